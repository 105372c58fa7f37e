/* Adds up a few matrices, and finishes the sum as a tile of a product does. */
#include "kernels/finish.inc"

enum { SUM_ROWS = 4 };

/* One vector of `count` columns, in each of `rows` rows. */
KP_INLINE void sum_tile(const kp_sum *sum, size_t row, size_t rows, size_t column, size_t count) {
  vec sums[SUM_ROWS];
  KP_UNROLL for (size_t i = 0; i < rows; i++) sums[i] = vec_all(0);
  for (const kp_term *term = sum->terms; term != sum->terms + sum->count; term++) {
    const float *values = term->values + (row * sum->stride) + column;
    const vec factors = term->factors ? vec_load_some(term->factors + column, count) : vec_all(1);
    KP_UNROLL for (size_t i = 0; i < rows; i++) {
      sums[i] = vec_fma(vec_load_some(values + (i * sum->stride), count), factors, sums[i]);
    }
  }
  const kp_output to = kp_output_at(sum->output, (row * sum->output.stride) + column, column);
  finish(to, (output_shape){rows, 1, count, count, NULL}, sums);
}

KP_INLINE void sum_rows(const kp_sum *sum, size_t row, size_t rows) {
  const size_t rest = sum->columns % KP_LANES, whole = sum->columns - rest;
  for (size_t column = 0; column < whole; column += KP_LANES) {
    sum_tile(sum, row, rows, column, KP_LANES);
  }
  if (rest) sum_tile(sum, row, rows, whole, rest);
}

static void sum_terms(const kp_sum *shared) {
  const kp_sum sum = *shared; /* which stores through y cannot be suspected of changing */
  size_t row = 0;
  for (; row + SUM_ROWS <= sum.rows; row += SUM_ROWS) sum_rows(&sum, row, SUM_ROWS);
  for (; row < sum.rows; row++) sum_rows(&sum, row, 1);
}
