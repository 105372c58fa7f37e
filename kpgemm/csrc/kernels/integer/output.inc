/* From a tile's integer sums to floats, which are then finished. */
#include "kernels/finish.inc"

enum { MOST_ROWS = 6, MOST_VECTORS = 4 };

/* Unsigned, since a sum with x offset by 128 may wrap on its way. */
typedef vec_bits integer_sums[MOST_ROWS][MOST_VECTORS];

/* Where a tile's sums go, and their scales, all from its first row and column on. */
typedef struct {
  kp_output to; /* without its bias */
  const float *bias, *row_scales, *scales;
  size_t columns;
} tile_output;

KP_INLINE tile_output output_of_tile(const kp_staged_work *work, size_t row, size_t column) {
  static const float no_bias[MOST_VECTORS * KP_LANES];
  kp_output to = kp_output_at(work->output, (row * work->output.stride) + column, column);
  const float *bias = to.bias ? to.bias : no_bias;
  to.bias = NULL;
  return (tile_output){to, bias, work->x.scales + row, work->w.scales + column,
                       work->w.columns - kp_min(column, work->w.columns)};
}

KP_INLINE void move_down(tile_output *output, size_t rows) {
  const size_t offset = rows * output->to.stride;
  output->to.y += offset;
  if (output->to.addend) output->to.addend += offset;
  output->row_scales += rows;
}

/* `count` lanes of the last vector are outputs. The bias joins in the FMA that scales each row. */
KP_INLINE void write_columns(int rows, int vectors, integer_sums sums, const tile_output *output,
                             size_t count) {
  vec y[MOST_ROWS * MOST_VECTORS];
  KP_UNROLL for (int j = 0; j < vectors; j++) {
    const vec scales = vec_load(output->scales + ((size_t)j * KP_LANES));
    KP_UNROLL for (int i = 0; i < rows; i++) {
      y[(i * vectors) + j] = __builtin_convertvector((vec_mask)sums[i][j], vec) * scales;
    }
  }
  KP_UNROLL for (int i = 0; i < rows; i++) {
    const vec scale = vec_load_all(output->row_scales + i);
    KP_UNROLL for (int j = 0; j < vectors; j++) {
      vec *sum = &y[(i * vectors) + j];
      *sum = vec_fma(*sum, scale, vec_load_some(output->bias + ((size_t)j * KP_LANES), count));
    }
  }
  kp_output to = output->to;
  to.bias = NULL;
  finish(to, (output_shape){rows, vectors, KP_LANES, count, NULL}, y);
}

/* The last vectors of a weight hold fewer than KP_LANES columns, or none. */
static void write_last_columns(int rows, integer_sums sums, const tile_output *output) {
  for (size_t j = 0, column = 0; column < output->columns; j++, column += KP_LANES) {
    tile_output own = *output;
    own.to = kp_output_at(own.to, column, 0);
    own.bias += column;
    own.scales += column;
    integer_sums some;
    if (rows == MOST_ROWS) {
      KP_UNROLL for (int i = 0; i < MOST_ROWS; i++) some[i][0] = sums[i][j];
      write_columns(MOST_ROWS, 1, some, &own, own.columns - column);
    }
    for (int i = 0; rows < MOST_ROWS && i < rows; i++) {
      if (i) move_down(&own, 1);
      some[0][0] = sums[i][j];
      write_columns(1, 1, some, &own, own.columns - column);
    }
  }
}

KP_INLINE void write_integer_sums(int rows, int vectors, integer_sums sums,
                                  const tile_output *output) {
  if (__builtin_expect((size_t)vectors * KP_LANES <= output->columns, 1)) {
    write_columns(rows, vectors, sums, output, KP_LANES);
    return;
  }
  integer_sums spilled; /* so that `sums` can stay in registers */
  KP_UNROLL for (int i = 0; i < rows; i++) {
    KP_UNROLL for (int j = 0; j < vectors; j++) spilled[i][j] = sums[i][j];
  }
  write_last_columns(rows, spilled, output);
}
