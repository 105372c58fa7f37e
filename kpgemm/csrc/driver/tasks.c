#include "driver/tasks.h"

/* A task is worth handing to another thread from this many vector multiply-adds: about 5 µs. */
enum { TASK_WORK = 1 << 15 };
/* Long work gets several tasks for each thread, in case one thread is slow or late. */
enum { TASKS_PER_THREAD = 4, LONG_TASK_WORK = 1 << 23 };

size_t kp_task_count(const kp_executor *executor, double work) {
  const size_t threads = executor ? executor->threads : 1;
  if (threads <= 1) return 1;
  /* A host may name twice the threads that it has, and a count in between would be uneven. */
  if (work < (double)threads * TASK_WORK) {
    return kp_max(kp_min((size_t)(work / TASK_WORK), kp_ceil_div(threads, 2)), 1);
  }
  size_t rounds = 1;
  while (rounds < TASKS_PER_THREAD && work >= 2.0 * LONG_TASK_WORK * (double)(rounds * threads)) {
    rounds *= 2;
  }
  return threads * rounds;
}

kp_grid kp_shape_grid(size_t tiles, size_t strips, size_t good_row_shares, size_t tasks) {
  kp_grid best = {tiles, strips, 1, 1};
  size_t least = SIZE_MAX;
  for (size_t rows = 1; rows <= kp_min(tasks, tiles); rows++) {
    const size_t columns = kp_max(kp_min(kp_div(tasks, rows), strips), 1);
    const size_t largest = kp_ceil_div(tiles, rows) * kp_ceil_div(strips, columns);
    /* Another share of the rows may be an eighth less even while it is good, and after that must be
     * an eighth better. */
    const size_t bar = rows <= good_row_shares ? least + (least / 8) : least - (least / 8) - 1;
    if (rows == 1 || largest <= bar) best = (kp_grid){tiles, strips, rows, columns};
    if (best.row_shares == rows) least = kp_min(least, largest);
  }
  return best;
}

/* The rounding, and whether subnormals are flushed to zero. Each thread has its own. */
#if defined(__x86_64__)
enum { EXCEPTIONS_SEEN = 0x3f };
static uint64_t get_mode(void) { return __builtin_ia32_stmxcsr() & ~(unsigned)EXCEPTIONS_SEEN; }
static void set_mode(uint64_t mode) { __builtin_ia32_ldmxcsr((unsigned)mode); }
#elif defined(__aarch64__)
static uint64_t get_mode(void) {
  uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
static void set_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#include <fenv.h>
static uint64_t get_mode(void) { return (uint64_t)fegetround(); }
static void set_mode(uint64_t mode) { fesetround((int)mode); }
#endif

typedef struct {
  kp_task task;
  void *arg;
  uint64_t mode;
} callers_work;

static void run_in_callers_mode(void *arg, size_t index) {
  const callers_work *work = arg;
  const uint64_t own = get_mode();
  if (own != work->mode) set_mode(work->mode);
  work->task(work->arg, index);
  if (own != work->mode) set_mode(own);
}

void kp_run_tasks(const kp_executor *executor, size_t count, kp_task task, void *arg) {
  if (executor && count > 1) {
    executor->run(executor->host, count, run_in_callers_mode,
                  &(callers_work){task, arg, get_mode()});
    return;
  }
  for (size_t i = 0; i < count; i++) task(arg, i);
}
