#include "pool.h"

#include <unistd.h>

/* Workers may only have been busy, so "no pool" is retried, after pauses that double up to this. */
enum { LONGEST_PAUSE = 63 };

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

static void run_on_pool(const kp_ort_pool *pool, size_t count, kp_task task, void *arg) {
  if (!succeeded(pool->ort,
                 pool->ort->KernelContext_ParallelFor(pool->context, task, count, 0, arg))) {
    for (size_t i = 0; i < count; i++) task(arg, i);
  }
}

static void run_all(void *host, size_t count, kp_task task, void *arg) {
  static atomic_size_t runs;
  const kp_ort_pool *pool = host;
  kp_ort_census *census = pool->census;
  if (count <= census->most_threads) { /* counting would show nothing new */
    run_on_pool(pool, count, task, arg);
    return;
  }
  parallel_run run = {.task = task, .arg = arg, .id = ++runs};
  run_on_pool(pool, count, run_task, &run);
  size_t threads = run.threads;
  if (threads > census->most_threads) census->most_threads = threads;
  if (threads == 1 && count > 1) {
    const int pause = census->next_pause;
    census->pause = pause;
    if (pause < LONGEST_PAUSE) census->next_pause = (2 * pause) + 1;
  }
}

static size_t estimate_threads(kp_ort_census *census) {
  size_t cpus = online_cpus(), seen = census->most_threads;
  if (seen > 1) return kp_ort_threads_to_ask_for(seen, cpus);
  if (census->pause <= 0) return cpus;
  --census->pause;
  return 1;
}

kp_executor kp_ort_executor(kp_ort_pool *pool) {
  return (kp_executor){.run = run_all, .host = pool, .threads = estimate_threads(pool->census)};
}
