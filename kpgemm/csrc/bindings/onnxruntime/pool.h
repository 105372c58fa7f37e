/* ONNX Runtime lends its pool but does not tell its size, so we count the threads that turn up.
 * The count only decides how finely a product is split; results never depend on it. */
#ifndef KPGEMM_ONNXRUNTIME_POOL_H
#define KPGEMM_ONNXRUNTIME_POOL_H

#include <stdatomic.h>

#include "kpgemm.h"
#include "ort.h"

/* What one kernel has learnt of its session's pool. Starts zeroed. */
typedef struct {
  atomic_size_t most_threads; /* in any one parallel run */
  atomic_int next_pause;      /* in calls, should no other thread join the next parallel run */
  atomic_int pause;           /* calls left that run alone, since the pool seems to be absent */
} kp_ort_census;

typedef struct {
  const kp_ort *ort;
  const OrtKernelContext *context;
  kp_ort_census *census;
} kp_ort_pool;

/* Twice the threads that were seen lets the count grow to the pool's size, and still divides evenly
 * among them, which the number of CPUs would not. */
static inline size_t kp_ort_threads_to_ask_for(size_t seen, size_t cpus) {
  return seen < cpus ? 2 * seen : seen;
}

/* Valid while `pool` is. */
kp_executor kp_ort_executor(kp_ort_pool *pool);

#endif
