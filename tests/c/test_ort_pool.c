/* The estimate of ONNX Runtime's pool, against an imitation of it on a machine of 64 CPUs. */
#include <pthread.h>

#include "bindings/onnxruntime/pool.h"
#include "support.h"

enum { CPUS = 64 };

long __wrap_sysconf(int name) {  // NOLINT(*-reserved-identifier, cert-dcl*)
  return name == _SC_NPROCESSORS_ONLN ? CPUS : -1;
}

static size_t pool_threads, awake_threads;

typedef struct {
  kp_task task;
  void *arg;
  size_t first, count;
} share;

static void *run_share(void *arg) {
  const share *own = arg;
  for (size_t i = own->first; i < own->count; i += awake_threads) own->task(own->arg, i);
  return NULL;
}

static OrtStatus *parallel_for(const OrtKernelContext *context, kp_task task, size_t count,
                               size_t batches, void *arg) {
  (void)context, (void)batches;
  const bool is_direct = pool_threads == 1 || count == 1;
  for (size_t i = 0; is_direct && i < count; i++) task(arg, i);
  if (is_direct) return NULL;
  void *(*volatile scheduler)(void *) = run_share; /* so that it is not inlined */
  scheduler(&(share){task, arg, 0, count});
  for (size_t first = 1; first < awake_threads; first++) {
    pthread_t worker;
    share own = {task, arg, first, count};
    CHECK(!pthread_create(&worker, NULL, run_share, &own) && !pthread_join(worker, NULL), "thread");
  }
  return NULL;
}

static void do_nothing(void *arg, size_t index) { (void)arg, (void)index; }

/* Runs an op that has a task for each thread. Returns how often it was told of `expected`. */
static size_t count_estimates(kp_ort_census *census, size_t runs, size_t expected) {
  static const kp_ort ort = {.KernelContext_ParallelFor = parallel_for};
  size_t matches = 0;
  while (runs--) {
    kp_ort_pool pool = {&ort, NULL, census};
    const kp_executor executor = kp_ort_executor(&pool);
    CHECK((executor.threads > 1) == (pool_threads > 1), "%zu of %zu threads", executor.threads,
          pool_threads);
    matches += executor.threads == expected;
    executor.run(executor.host, executor.threads, do_nothing, NULL);
  }
  return matches;
}

int main(void) {
  pool_threads = awake_threads = 1;
  CHECK(count_estimates(&(kp_ort_census){0}, 100, 1) == 100, "without a pool, nothing is split");
  kp_ort_census census = {0};
  pool_threads = 6;
  CHECK(count_estimates(&census, 3000, 2) > 2980, "workers that never help are still asked");
  awake_threads = pool_threads;
  count_estimates(&census, 1025, 0);
  CHECK(count_estimates(&census, 100, 6) > 90, "workers that turn up late are counted");
  printf("%s: pool ok\n", kp_isa());
  return 0;
}
