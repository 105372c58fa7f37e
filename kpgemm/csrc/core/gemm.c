#include "core/gemm.h"

#include <stdatomic.h>

#include "core/region.h"
#include "core/sweep.h"

/* A task is worth handing to another thread from this many vector multiply-adds: about 5 µs. */
enum { TASK_WORK = 1 << 15 };
/* Reading a weight takes as long as multiplying it by about this many rows. */
enum { ROWS_PER_READ = 3 };
/* Long products get several tasks for each thread, in case one thread is slow or late. */
enum { TASKS_PER_THREAD = 4, LONG_TASK_WORK = 1 << 23 };
/* Every share of the rows reads all its weights again, which this many rows make up for. */
enum { SHARE_ROWS = 48 };

typedef struct {
  const kp_problem *problem;
  const kp_blocking *blocking;
  size_t strips, row_shares, column_shares;
  atomic_bool out_of_memory;
} task_grid;

static kp_range share_of(size_t total, size_t shares, size_t index) {
  if (shares <= 1) return (kp_range){0, total};
  return (kp_range){total * index / shares, total * (index + 1) / shares};
}

static void run_task(void *arg, size_t index) {
  task_grid *grid = arg;
  const kp_blocking *blocking = grid->blocking;
  kp_range tiles = share_of(blocking->tiles, grid->row_shares, index % grid->row_shares);
  kp_range strips = share_of(grid->strips, grid->column_shares, index / grid->row_shares);
  kp_range columns = {strips.begin * blocking->strip,
                      kp_min(strips.end * blocking->strip, grid->problem->format.n)};
  if (!kp_run_region(grid->problem, blocking, tiles, columns)) grid->out_of_memory = true;
}

static void run_sweep_task(void *arg, size_t index) {
  const task_grid *grid = arg;
  const size_t line = KP_CACHE_LINE / sizeof(float), m = grid->problem->m;
  kp_range lines = share_of(kp_ceil_div(m, line), grid->row_shares, index);
  kp_run_sweep(grid->problem, kp_this_machine()->kernels,
               (kp_range){lines.begin * line, kp_min(lines.end * line, m)});
}

static size_t task_count(const kp_format *format, size_t m, size_t lanes, size_t threads) {
  double work = (double)(m + ROWS_PER_READ) * (double)format->k *
                (double)(format->n + ROWS_PER_READ) / (double)lanes;
  if (work < (double)threads * TASK_WORK) return (size_t)(work / TASK_WORK);
  size_t rounds = 1;
  while (rounds < TASKS_PER_THREAD && work >= 2.0 * LONG_TASK_WORK * (double)(rounds * threads)) {
    rounds *= 2;
  }
  return threads * rounds;
}

/* Shares of the rows are best, as each stages only its own x; the columns make up the rest. */
static void shape_grid(task_grid *grid, size_t tasks) {
  size_t tiles = grid->blocking->tiles;
  size_t rows = kp_min(tasks, kp_max(kp_min(grid->problem->m / SHARE_ROWS, tiles), 1));
  while (tasks % rows) rows--;
  grid->column_shares = kp_max(kp_min(tasks / rows, grid->strips), 1);
  grid->row_shares = kp_max(kp_min(tasks / grid->column_shares, tiles), 1);
}

/* Winograd's scaling reads whole rows of x, and needs a norm that packing found usable. */
static bool needs_exact_kernel(const kp_problem *problem) {
  const kp_format *format = &problem->format;
  if (format->precision != KP_F32_FAST) return false;
  float norm = ((const float *)problem->w)[(format->k + 1) * format->n];
  return problem->x_depth != 1 || !(norm >= KP_LEAST_NORM && norm <= 1 / KP_LEAST_NORM);
}

static void run_tasks(const kp_executor *executor, kp_task task, task_grid *grid) {
  size_t count = grid->row_shares * grid->column_shares;
  if (executor && count > 1) {
    executor->run(executor->host, count, task, grid);
  } else {
    task(grid, 0);
  }
}

kp_status kp_gemm(const kp_problem *problem, const kp_executor *executor, kp_precision *ran) {
  const kp_machine *machine = kp_this_machine();
  size_t threads = executor ? executor->threads : 1;
  size_t tasks =
      threads > 1
          ? kp_max(task_count(&problem->format, problem->m, machine->kernels->lanes, threads), 1)
          : 1;
  task_grid grid = {.problem = problem, .row_shares = 1, .column_shares = 1};
  if (kp_sweep_pays(problem, machine->kernels)) {
    *ran = KP_F32;
    grid.row_shares = kp_max(kp_min(tasks, problem->m / SHARE_ROWS), 1);
    run_tasks(executor, run_sweep_task, &grid);
    return KP_OK;
  }
  kp_blocking blocking;
  kp_plan_blocks(machine, &problem->format, problem->m, needs_exact_kernel(problem), &blocking);
  *ran = kp_blocking_precision(&blocking);
  grid.blocking = &blocking;
  if (tasks == 1) {
    const kp_range tiles = {0, blocking.tiles}, columns = {0, problem->format.n};
    return kp_run_region(problem, &blocking, tiles, columns) ? KP_OK : KP_NO_MEMORY;
  }
  grid.strips = kp_ceil_div(problem->format.n, blocking.strip);
  shape_grid(&grid, tasks);
  run_tasks(executor, run_task, &grid);
  return grid.out_of_memory ? KP_NO_MEMORY : KP_OK;
}

bool kp_worth_threads(const kp_format *format, size_t m) {
  const kp_kernels *kernels = kp_this_machine()->kernels;
  return kernels && task_count(format, m, kernels->lanes, 2) > 1;
}

void kp_activate(kp_activation activation, float *values, size_t count) {
  kp_this_machine()->kernels->activate(activation, values, count);
}
