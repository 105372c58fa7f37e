/* The driver for a left operand with few rows, which stages nothing. */
#include "driver/blocking.h"
#include "driver/methods.h"
#include "driver/tasks.h"
#include "kernels/basic/basic.h"

/* From this many rows of the weight, staging x and transposing y have paid for themselves. */
enum { MOST_ROWS = 80 };
/* The block of x that every panel passes over. Its rows may be a power of two apart and so share
 * cache sets, which is why it is shallow. */
enum { BLOCK_DEPTH = 64, BLOCK_COLUMNS = 192 };

static bool suits(const kp_machine *machine, const kp_problem *problem) {
  return problem->x_row == 1 && problem->y_row == 1 && problem->format.layout == KP_K4M4 &&
         problem->format.n <= kp_min(problem->m, MOST_ROWS) &&
         problem->m >= 2 * KP_BEST(machine, kp_basic)->lanes;
}

static void run_block(const kp_problem *problem, kp_range columns, kp_range depth) {
  const kp_machine *machine = kp_this_machine();
  const size_t k = problem->format.k, n = problem->format.n;
  const bool first = depth.begin == 0, last = depth.end == k;
  kp_sweep sweep = {.columns = columns.end - columns.begin,
                    .depth = depth.end - depth.begin,
                    .x = problem->x + (depth.begin * problem->x_depth) + columns.begin,
                    .x_stride = problem->x_depth,
                    .y_stride = problem->y_column,
                    .relu = last && problem->activation == KP_RELU};
  for (size_t row = 0; row < n; row += sweep.rows) {
    const size_t at = (row * sweep.y_stride) + columns.begin;
    sweep.rows = kp_panel_width(KP_K4M4, n - row);
    sweep.w = (const float *)problem->w + (row * k) + (depth.begin * sweep.rows);
    sweep.y = problem->y + at;
    sweep.bias = first && problem->bias ? problem->bias + row : NULL;
    sweep.addend = sweep.y;
    if (first) sweep.addend = problem->residual ? problem->residual + at : NULL;
    KP_BEST(machine, kp_float)->sweep(&sweep);
    for (size_t i = 0; last && problem->activation > KP_RELU && i < sweep.rows; i++) {
      kp_basic()->activate(problem->activation, sweep.y + (i * sweep.y_stride), sweep.columns);
    }
  }
}

typedef struct {
  const kp_problem *problem;
  size_t shares;
} job;

/* Each sum runs in the same order, whatever the task's columns. */
static void run_task(void *arg, size_t index) {
  const job *work = arg;
  const kp_problem *problem = work->problem;
  const size_t k = problem->format.k, line = KP_CACHE_LINE / sizeof(float);
  const kp_range lines = kp_share_of(kp_ceil_div(problem->m, line), work->shares, index);
  const kp_range columns = {lines.begin * line, kp_min(lines.end * line, problem->m)};
  for (size_t column = columns.begin; column < columns.end; column += BLOCK_COLUMNS) {
    kp_range block = {column, kp_min(column + BLOCK_COLUMNS, columns.end)}, depth = {0, 0};
    do {
      depth = (kp_range){depth.end, depth.end + kp_next_block(k - depth.end, BLOCK_DEPTH, 1)};
      run_block(problem, block, depth);
    } while (depth.end < k);
  }
}

static kp_status run(const kp_method *method, const kp_problem *problem,
                     const kp_executor *executor) {
  const size_t tasks = kp_product_tasks(method, problem, executor);
  job work = {problem, kp_max(kp_min(tasks, problem->m / KP_SHARE_ROWS), 1)};
  kp_run_tasks(executor, work.shares, run_task, &work);
  return KP_OK;
}

static kp_block_sizes blocks(const kp_method *method, const kp_problem *problem) {
  (void)method;
  const size_t rows = kp_min(problem->m, BLOCK_COLUMNS), n = problem->format.n;
  return (kp_block_sizes){rows, kp_next_block(problem->format.k, BLOCK_DEPTH, 1), n, rows,
                          kp_panel_width(KP_K4M4, n)};
}

const kp_method kp_by_sweep = {"sweep", NULL, 1, .suits = suits, .run = run, .blocks = blocks};
