#include "driver/tasks.h"

#include <stdatomic.h>

#include "base/scratch.h"

/* A task is worth handing to another thread from this many vector multiply-adds: about 5 µs. */
enum { TASK_WORK = 1 << 15 };
/* Long work gets several tasks for each thread, in case one thread is slow or late. */
enum { TASKS_PER_THREAD = 4, LONG_TASK_WORK = 1 << 23 };

size_t kp_task_count(const kp_executor *executor, double work) {
  const size_t threads = executor ? executor->threads : 1;
  if (threads <= 1) return 1;
  if (work < (double)threads * TASK_WORK) return kp_max((size_t)(work / TASK_WORK), 1);
  size_t rounds = 1;
  while (rounds < TASKS_PER_THREAD && work >= 2.0 * LONG_TASK_WORK * (double)(rounds * threads)) {
    rounds *= 2;
  }
  return threads * rounds;
}

double kp_shared_time(const kp_executor *executor, double work) {
  const size_t tasks = kp_task_count(executor, work);
  return tasks > 1 ? (work / (double)kp_min(tasks, executor->threads)) + TASK_WORK : work;
}

kp_grid kp_shape_grid(size_t tiles, size_t strips, size_t good_row_shares, size_t tasks) {
  kp_grid best = {tiles, strips, 1, 1};
  size_t least = SIZE_MAX;
  for (size_t rows = 1; rows <= kp_min(tasks, tiles); rows++) {
    const size_t columns = kp_max(kp_min(kp_div(tasks, rows), strips), 1);
    const size_t largest = kp_ceil_div(tiles, rows) * kp_ceil_div(strips, columns);
    /* A grid may be an eighth less even if it gives more threads work, or as many with another good
     * share of the rows. Any other must be an eighth better. */
    const size_t used = rows * columns;
    const bool is_preferred =
        used > kp_grid_tasks(best) || (used == kp_grid_tasks(best) && rows <= good_row_shares);
    const size_t bar = is_preferred ? least + (least / 8) : least - (least / 8) - 1;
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

/* Each thread allocates for itself, and so tends to get memory that is still in its own cache. */
static kp_status work_with_scratch(kp_worker *worker, void *arg, kp_range units, size_t bytes) {
  kp_scratch holder;
  void *scratch = kp_take_scratch(&holder, bytes);
  const kp_status status = scratch ? worker(arg, units, scratch) : KP_NO_MEMORY;
  kp_free_scratch(&holder);
  return status;
}

typedef struct {
  kp_worker *worker;
  void *arg;
  size_t tasks, units, scratch_bytes;
  uint64_t mode;
  _Atomic kp_status status;
} shared_work;

static void run_task(void *arg, size_t index) {
  shared_work *work = arg;
  const uint64_t own = get_mode();
  if (own != work->mode) set_mode(work->mode);
  const kp_range units = kp_share_of(work->units, work->tasks, index);
  const kp_status status = work_with_scratch(work->worker, work->arg, units, work->scratch_bytes);
  if (status != KP_OK) work->status = status;
  if (own != work->mode) set_mode(own);
}

kp_status kp_share_out(const kp_executor *executor, size_t tasks, size_t units,
                       size_t scratch_bytes, kp_worker *worker, void *arg) {
  if (units == 0) return KP_OK;
  tasks = kp_min(tasks, units);
  if (!executor || tasks <= 1) {
    return work_with_scratch(worker, arg, (kp_range){0, units}, scratch_bytes);
  }
  shared_work work = {worker, arg, tasks, units, scratch_bytes, get_mode(), KP_OK};
  executor->run(executor->host, tasks, run_task, &work);
  return work.status;
}
