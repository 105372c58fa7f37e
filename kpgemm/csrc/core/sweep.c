#include "core/sweep.h"

/* From this many rows of the weight, staging x and transposing y have paid for themselves. */
enum { MOST_ROWS = 80 };
/* The block of x that every panel passes over. Its rows may be a power of two apart and so share
 * cache sets, which is why it is shallow. */
enum { BLOCK_DEPTH = 64, BLOCK_COLUMNS = 192 };

bool kp_sweep_pays(const kp_problem *problem, const kp_kernels *kernels) {
  return problem->x_row == 1 && problem->y_row == 1 && problem->format.layout == KP_K4M4 &&
         problem->format.n <= kp_min(problem->m, MOST_ROWS) && problem->m >= 2 * kernels->lanes;
}

static void run_block(const kp_problem *problem, const kp_kernels *kernels, kp_range columns,
                      kp_range depth) {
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
    kernels->sweep(&sweep);
    for (size_t i = 0; last && problem->activation > KP_RELU && i < sweep.rows; i++) {
      kernels->activate(problem->activation, sweep.y + (i * sweep.y_stride), sweep.columns);
    }
  }
}

void kp_run_sweep(const kp_problem *problem, const kp_kernels *kernels, kp_range columns) {
  const size_t k = problem->format.k;
  for (size_t column = columns.begin; column < columns.end; column += BLOCK_COLUMNS) {
    kp_range block = {column, kp_min(column + BLOCK_COLUMNS, columns.end)}, depth = {0, 0};
    do {
      depth = (kp_range){depth.end, depth.end + kp_next_block(k - depth.end, BLOCK_DEPTH, 1)};
      run_block(problem, kernels, block, depth);
    } while (depth.end < k);
  }
}
