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

static bool suits(const kp_method *self, const kp_machine *machine, const kp_problem *problem) {
  (void)self;
  return problem->x_row == 1 && problem->output.stride == 1 && problem->format.layout == KP_K4M4 &&
         problem->format.n <= kp_min(problem->m, MOST_ROWS) &&
         problem->m >= 2 * KP_BEST(machine, kp_basic)->lanes;
}

static void run_block(const kp_problem *problem, kp_range columns, kp_range depth) {
  const kp_machine *machine = kp_this_machine();
  const size_t k = problem->format.k, n = problem->format.n;
  kp_output to = kp_output_of_pass(problem->output, depth.begin == 0, depth.end == k);
  to.stride = problem->y_column;
  kp_sweep sweep = {.columns = kp_length(columns),
                    .depth = kp_length(depth),
                    .x = problem->x + (depth.begin * problem->x_depth) + columns.begin,
                    .x_stride = problem->x_depth};
  for (size_t row = 0; row < n; row += sweep.rows) {
    sweep.rows = kp_panel_width(KP_K4M4, n - row);
    sweep.w = (const float *)problem->w + (row * k) + (depth.begin * sweep.rows);
    sweep.output = kp_output_at(to, (row * to.stride) + columns.begin, row);
    KP_BEST(machine, kp_float)->sweep(&sweep);
    if (kp_tiles_activate(to.activation)) continue;
    kp_activate_rows(kp_basic()->activate, &sweep.output, sweep.rows, sweep.columns);
  }
}

/* Tasks take whole cache lines of each row. A sum runs in the same order, whichever they are. */
enum { LINE = KP_CACHE_LINE / sizeof(float) };

static kp_status run_lines(void *arg, kp_range lines, void *scratch) {
  (void)scratch;
  const kp_problem *problem = arg;
  const size_t k = problem->format.k, end = kp_min(lines.end * LINE, problem->m);
  for (size_t column = lines.begin * LINE; column < end; column += BLOCK_COLUMNS) {
    kp_range block = {column, kp_min(column + BLOCK_COLUMNS, end)}, depth = {0, 0};
    do {
      depth = (kp_range){depth.end, depth.end + kp_next_block(k - depth.end, BLOCK_DEPTH, 1)};
      run_block(problem, block, depth);
    } while (depth.end < k);
  }
  return KP_OK;
}

static kp_status run(const kp_method *method, const kp_problem *problem,
                     const kp_executor *executor) {
  const size_t tasks =
      kp_min(kp_product_tasks(method, problem, executor), problem->m / KP_SHARE_ROWS);
  return kp_share_out(executor, tasks, kp_ceil_div(problem->m, LINE), 0, run_lines,
                      (void *)problem);
}

static kp_block_sizes blocks(const kp_method *method, const kp_problem *problem) {
  (void)method;
  const size_t rows = kp_min(problem->m, BLOCK_COLUMNS), n = problem->format.n;
  return (kp_block_sizes){rows, kp_next_block(problem->format.k, BLOCK_DEPTH, 1), n, rows,
                          kp_panel_width(KP_K4M4, n)};
}

const kp_method kp_by_sweep = {"sweep", NULL, 1, .suits = suits, .run = run, .blocks = blocks};
