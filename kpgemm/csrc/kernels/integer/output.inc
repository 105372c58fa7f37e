/* From a tile's integer sums to y. */

enum { MOST_ROWS = 6, MOST_VECTORS = 4 };

/* Unsigned, since a sum with x offset by 128 may wrap on its way. */
typedef vec_bits integer_sums[MOST_ROWS][MOST_VECTORS];

/* Stores leave in order, so a tile's misses in y can take as long as its arithmetic. */
KP_INLINE void prefetch_outputs(int rows, int vectors, const kp_staged_output *to, size_t row,
                                size_t column) {
  const float *y = to->y + (row * to->y_stride) + column;
  KP_UNROLL for (int i = 0; i < rows; i++) {
    KP_UNROLL for (int j = 0; j < vectors * KP_LANES; j += KP_CACHE_LINE / sizeof *y) {
      __builtin_prefetch(y + (i * to->y_stride) + j, 0, 2);
    }
  }
}

/* Adds the addend, applies ReLU and stores, a row at a time. `count` lanes of each vector are real.
 */
KP_INLINE void write_floats(int rows, int vectors, vec y[][MOST_VECTORS], kp_staged_output to,
                            size_t row, size_t column, size_t count) {
  const size_t corner = (row * to.y_stride) + column;
  if (to.addend) {
    KP_UNROLL for (int i = 0; i < rows; i++) {
      KP_UNROLL for (int j = 0; j < vectors; j++) {
        y[i][j] +=
            vec_load_some(to.addend + corner + (i * to.y_stride) + ((size_t)j * KP_LANES), count);
      }
    }
  }
  const vec least = vec_all(to.relu ? 0 : -__builtin_inff());
  KP_UNROLL for (int i = 0; i < rows; i++) {
    KP_UNROLL for (int j = 0; j < vectors; j++) {
      vec_store_some(to.y + corner + (i * to.y_stride) + ((size_t)j * KP_LANES),
                     vec_at_least(y[i][j], least), count);
    }
  }
}

KP_INLINE void write_columns(int rows, int vectors, integer_sums sums, const kp_staged_block *block,
                             size_t element, const kp_staged_output *to, size_t row, size_t column,
                             size_t count) {
  vec y[MOST_ROWS][MOST_VECTORS];
  KP_UNROLL for (int j = 0; j < vectors; j++) {
    const size_t first = column + ((size_t)j * KP_LANES);
    const vec scales = load_scales(block, element, first);
    const vec bias = to->bias ? vec_load_some(to->bias + first, count) : vec_all(0);
    KP_UNROLL for (int i = 0; i < rows; i++) {
      const vec product = __builtin_convertvector((vec_mask)sums[i][j], vec) * scales;
      y[i][j] = vec_fma(product, vec_load_all(&block->row_scales[row + i]), bias);
    }
  }
  write_floats(rows, vectors, y, *to, row, column, count);
}

/* The last vectors of a weight hold fewer than KP_LANES columns, or none. */
static void write_last_columns(int rows, int vectors, integer_sums sums,
                               const kp_staged_block *block, const kp_staged_output *to, size_t row,
                               size_t column) {
  for (int j = 0; j < vectors && column < to->columns.end; j++, column += KP_LANES) {
    for (int i = 0; i < rows; i++) {
      integer_sums one;
      one[0][0] = sums[i][j];
      write_columns(1, 1, one, block, block->segments.element, to, row + i, column,
                    to->columns.end - column);
    }
  }
}

KP_INLINE void write_integer_sums(int rows, int vectors, integer_sums sums,
                                  const kp_staged_block *block, size_t element,
                                  const kp_staged_output *to, size_t row, size_t column) {
  const size_t count = (size_t)vectors * KP_LANES;
  if (column + count <= to->columns.end) {
    write_columns(rows, vectors, sums, block, element, to, row, column, KP_LANES);
    return;
  }
  integer_sums spilled; /* so that `sums` can stay in registers */
  KP_UNROLL for (int i = 0; i < rows; i++) {
    KP_UNROLL for (int j = 0; j < vectors; j++) spilled[i][j] = sums[i][j];
  }
  write_last_columns(rows, vectors, spilled, block, to, row, column);
}
