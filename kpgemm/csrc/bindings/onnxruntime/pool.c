#include "pool.h"

#include <unistd.h>

#include "base/sizes.h"

/* Workers may only have been busy or asleep, so we look for more of them again and again, after
 * pauses that double up to this. */
enum { LONGEST_PAUSE = 1023 };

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

static void run_on_pool(const kp_ort_pool *pool, size_t count, kp_task task, void *arg) {
  if (!succeeded(pool->ort,
                 pool->ort->KernelContext_ParallelFor(pool->context, task, count, 0, arg))) {
    for (size_t i = 0; i < count; i++) task(arg, i);
  }
}

static void note_stack_frame(void *frame, size_t index) {
  if (index == 0) *(void **)frame = __builtin_frame_address(0);
}

/* A session of one thread has no pool, and runs any number of tasks from the same plain loop. A
 * pool runs a lone task directly and two through its scheduler, so the first task's stack frame
 * moves. Counting threads could not tell: a short op is over before a sleeping worker wakes. */
static bool has_pool(const kp_ort_pool *pool) {
  void *alone = NULL, *in_company = NULL;
  run_on_pool(pool, 1, note_stack_frame, (void *)&alone);
  run_on_pool(pool, 2, note_stack_frame, (void *)&in_company);
  return alone != in_company;
}

static void count_thread_and_run(void *arg, size_t index) {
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
  kp_ort_census *census = pool->census;
  const bool is_paused = census->pause > 0;
  if (is_paused) --census->pause;
  if (is_paused || count <= census->threads) {
    run_on_pool(pool, count, task, arg);
    return;
  }
  parallel_run run = {.task = task, .arg = arg, .id = ++runs};
  run_on_pool(pool, count, count_thread_and_run, &run);
  if (run.threads > census->threads) {
    census->threads = run.threads;
    census->next_pause = 0;
  }
  const int pause = census->next_pause;
  census->pause = pause;
  if (pause < LONGEST_PAUSE) census->next_pause = (2 * pause) + 1;
}

kp_executor kp_ort_executor(kp_ort_pool *pool) {
  kp_ort_census *census = pool->census;
  if (!census->threads) census->threads = has_pool(pool) ? 2 : 1;
  size_t threads = census->threads;
  /* To find more threads, there must be tasks for them. */
  if (threads > 1 && census->pause <= 0) threads = kp_max(threads, online_cpus());
  return (kp_executor){.run = run_all, .host = pool, .threads = threads};
}
