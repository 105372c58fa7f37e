/* A left operand with few rows, where transposing x and y would cost more than the product.
 * Vectors run along the rows of x and y as they lie, and each weight is broadcast. */

/* With 4 rows, 3 vectors fit 16 registers. */
enum { SWEEP_VECTORS = KP_MAX_WIDE_ROWS >= 4 ? 4 : 3 };

/* `vectors` vectors from `column` on, of which the last holds `count` values. */
KP_INLINE void sweep_tile(const kp_sweep *sweep, size_t rows, size_t column, size_t vectors,
                          size_t count) {
  vec sums[4][2 * SWEEP_VECTORS];
  KP_UNROLL for (size_t i = 0; i < rows; i++) {
    KP_UNROLL for (size_t j = 0; j < vectors; j++) sums[i][j] =
        vec_all(sweep->output.bias ? sweep->output.bias[i] : 0);
  }
  const float *w = sweep->w;
  const size_t stride = sweep->x_stride, depth = sweep->depth;
  for (size_t k = 0; k < depth; k++, w += rows) {
    const float *x = sweep->x + (k * stride) + column;
    vec values[2 * SWEEP_VECTORS];
    KP_UNROLL for (size_t j = 0; j < vectors; j++) values[j] =
        vec_load_some(x + (j * KP_LANES), count);
    KP_UNROLL for (size_t i = 0; i < rows; i++) {
      vec weight = vec_all(w[i]);
      KP_UNROLL for (size_t j = 0; j < vectors; j++) sums[i][j] =
          vec_fma(weight, values[j], sums[i][j]);
    }
  }
  KP_UNROLL for (size_t i = 0; i < rows; i++) {
    kp_output to = kp_output_at(sweep->output, (i * sweep->output.stride) + column, 0);
    to.bias = NULL; /* the sums began with it */
    finish(to, (output_shape){1, vectors, KP_LANES, count, NULL}, sums[i]);
  }
}

KP_INLINE void sweep_rows(const kp_sweep *sweep, size_t rows) {
  const size_t wide = rows == 4 ? SWEEP_VECTORS : 2 * SWEEP_VECTORS, end = sweep->columns;
  size_t column = 0;
  for (; column + (wide * KP_LANES) <= end; column += wide * KP_LANES)
    sweep_tile(sweep, rows, column, wide, KP_LANES);
  for (; column + (2 * (size_t)KP_LANES) <= end; column += 2 * (size_t)KP_LANES)
    sweep_tile(sweep, rows, column, 2, KP_LANES);
  for (; column + KP_LANES <= end; column += KP_LANES) sweep_tile(sweep, rows, column, 1, KP_LANES);
  if (column < end) sweep_tile(sweep, rows, column, 1, end - column);
}

static void sweep_panel(const kp_sweep *sweep) {
  if (sweep->rows == 4) sweep_rows(sweep, 4);
  if (sweep->rows == 2) sweep_rows(sweep, 2);
  if (sweep->rows == 1) sweep_rows(sweep, 1);
}
