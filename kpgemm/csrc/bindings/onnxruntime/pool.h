/* ONNX Runtime lends its pool but does not tell its size, so we count the threads that turn up.
 * The count only decides how finely an op is split; results never depend on it. */
#ifndef KPGEMM_ONNXRUNTIME_POOL_H
#define KPGEMM_ONNXRUNTIME_POOL_H

#include <stdatomic.h>

#include "kpgemm.h"
#include "ort.h"

/* What one kernel has learnt of its session's pool. Starts zeroed. */
typedef struct {
  atomic_size_t threads; /* that the pool has at least */
  atomic_int pause;      /* parallel runs until we next look for more */
  atomic_int next_pause; /* the pause after that, should we find none */
} kp_ort_census;

typedef struct {
  const kp_ort *ort;
  const OrtKernelContext *context;
  kp_ort_census *census;
} kp_ort_pool;

/* Valid while `pool` is. */
kp_executor kp_ort_executor(kp_ort_pool *pool);

#endif
