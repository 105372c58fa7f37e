/* From a tile's integer sums to floats, which are then finished. */
#include "kernels/finish.inc"

enum { MOST_ROWS = 6, MOST_VECTORS = 4 };

/* Unsigned, since a sum with x offset by 128 may wrap on its way. */
typedef vec_bits integer_sums[MOST_ROWS][MOST_VECTORS];

/* `count` lanes of the last vector are outputs. The bias joins in the FMA that scales each row. */
KP_INLINE void write_columns(int rows, int vectors, integer_sums sums, const kp_staged_work *work,
                             size_t row, size_t column, size_t count) {
  kp_output to = kp_output_at(work->output, (row * work->output.stride) + column, column);
  vec y[MOST_ROWS * MOST_VECTORS];
  KP_UNROLL for (int j = 0; j < vectors; j++) {
    const size_t first = (size_t)j * KP_LANES;
    const vec scales = vec_load(work->w.scales + column + first);
    const vec bias = to.bias ? vec_load_some(to.bias + first, count) : vec_all(0);
    KP_UNROLL for (int i = 0; i < rows; i++) {
      const vec product = __builtin_convertvector((vec_mask)sums[i][j], vec) * scales;
      y[(i * vectors) + j] = vec_fma(product, vec_load_all(&work->x.scales[row + i]), bias);
    }
  }
  to.bias = NULL;
  finish(to, (output_shape){rows, vectors, KP_LANES, count, NULL}, y);
}

/* The last vectors of a weight hold fewer than KP_LANES columns, or none. */
static void write_last_columns(int rows, int vectors, integer_sums sums, const kp_staged_work *work,
                               size_t row, size_t column) {
  for (int j = 0; j < vectors && column < work->w.columns; j++, column += KP_LANES) {
    for (int i = 0; i < rows; i++) {
      integer_sums one;
      one[0][0] = sums[i][j];
      write_columns(1, 1, one, work, row + i, column, work->w.columns - column);
    }
  }
}

KP_INLINE void write_integer_sums(int rows, int vectors, integer_sums sums,
                                  const kp_staged_work *work, size_t row, size_t column) {
  if (column + ((size_t)vectors * KP_LANES) <= work->w.columns) {
    write_columns(rows, vectors, sums, work, row, column, KP_LANES);
    return;
  }
  integer_sums spilled; /* so that `sums` can stay in registers */
  KP_UNROLL for (int i = 0; i < rows; i++) {
    KP_UNROLL for (int j = 0; j < vectors; j++) spilled[i][j] = sums[i][j];
  }
  write_last_columns(rows, vectors, spilled, work, row, column);
}
