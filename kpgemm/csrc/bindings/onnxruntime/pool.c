#include "pool.h"

#include <unistd.h>

/* Workers may only have been busy, so "no pool" takes several runs to conclude and is retried. */
enum { LONELY_RUNS_TO_GIVE_UP = 3, CALLS_BETWEEN_RETRIES = 64 };

typedef struct {
  kp_task task;
  void *arg;
  size_t id;
  atomic_size_t threads;
} parallel_run;

static size_t online_cpus(void) {
  static atomic_long cached;
  if (cached <= 0) cached = sysconf(_SC_NPROCESSORS_ONLN);
  return cached > 0 ? (size_t)cached : 1;
}

static void run_task(void *arg, size_t index) {
  static _Thread_local size_t last_run;
  parallel_run *run = arg;
  if (last_run != run->id) {
    last_run = run->id;
    ++run->threads;
  }
  run->task(run->arg, index);
}

static void run_all(void *host, size_t count, kp_task task, void *arg) {
  static atomic_size_t runs;
  const kp_ort_pool *pool = host;
  parallel_run run = {.task = task, .arg = arg, .id = ++runs};
  if (!succeeded(ort.KernelContext_ParallelFor(pool->context, run_task, count, 0, &run))) {
    for (size_t i = 0; i < count; i++) task(arg, i);
  }
  size_t threads = run.threads;
  if (threads > pool->census->most_threads) pool->census->most_threads = threads;
  if (threads == 1 && count > 1) ++pool->census->lonely_runs;
}

static size_t estimate_threads(kp_ort_census *census) {
  size_t cpus = online_cpus(), seen = census->most_threads;
  /* Asking for twice what we saw lets the count grow to the pool's size. */
  if (seen > 1) return 2 * seen < cpus ? 2 * seen : cpus;
  if (census->lonely_runs < LONELY_RUNS_TO_GIVE_UP) return cpus;
  return ++census->lonely_calls % CALLS_BETWEEN_RETRIES ? 1 : cpus;
}

kp_executor kp_ort_executor(kp_ort_pool *pool) {
  return (kp_executor){.run = run_all, .host = pool, .threads = estimate_threads(pool->census)};
}
