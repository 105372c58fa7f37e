/* Turns blocks of x and y for a left operand: in squares of whole vectors, then of four, then
 * singly. */

typedef float four __attribute__((vector_size(16), aligned(4), may_alias));

typedef struct {
  const float *from, *addend;
  float *to;
  size_t from_stride, to_stride;
} transposition;

KP_INLINE void transpose_vectors(transposition t, size_t row, size_t column) {
  vec square[KP_LANES];
  KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
    square[i] = vec_load(t.from + ((row + i) * t.from_stride) + column);
  }
  vec_transpose(square, 1);
  KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
    size_t at = ((column + i) * t.to_stride) + row;
    vec_store(t.to + at, t.addend ? square[i] + vec_load(t.addend + at) : square[i]);
  }
}

KP_INLINE void transpose_fours(transposition t, size_t row, size_t column) {
  four square[4];
  KP_UNROLL for (size_t i = 0; i < 4; i++) {
    square[i] = *(const four *)(t.from + ((row + i) * t.from_stride) + column);
  }
  KP_UNROLL for (int round = 0; round < 2; round++) {
    const four a = square[0], b = square[1], c = square[2], d = square[3];
    square[0] = (four){a[0], c[0], a[1], c[1]};
    square[1] = (four){a[2], c[2], a[3], c[3]};
    square[2] = (four){b[0], d[0], b[1], d[1]};
    square[3] = (four){b[2], d[2], b[3], d[3]};
  }
  KP_UNROLL for (size_t i = 0; i < 4; i++) {
    size_t at = ((column + i) * t.to_stride) + row;
    if (t.addend) square[i] += *(const four *)(t.addend + at);
    *(four *)(t.to + at) = square[i];
  }
}

/* Covers with squares of `size` what those of `larger` left over. */
KP_INLINE void transpose_edges(transposition t, size_t rows, size_t columns, size_t size,
                               size_t larger) {
  const size_t done_rows = rows - (rows % larger);
  const size_t done_columns = columns - (columns % larger);
  for (size_t row = 0; row + size <= rows; row += size) {
    for (size_t column = row < done_rows ? done_columns : 0; column + size <= columns;
         column += size) {
      if (size == 4) {
        transpose_fours(t, row, column);
      } else {
        const size_t at = (column * t.to_stride) + row;
        const float value = t.from[(row * t.from_stride) + column];
        t.to[at] = t.addend ? value + t.addend[at] : value;
      }
    }
  }
}

static void transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to,
                      size_t to_stride, const float *addend) {
  const transposition t = {from, addend, to, from_stride, to_stride};
  /* A last square may overlap the one before, unless it would then add to its own output. */
  const bool overlaps = rows >= KP_LANES && columns >= KP_LANES && addend != to;
  const size_t least = overlaps ? 1 : KP_LANES;
  for (size_t column = 0; column + least <= columns; column += KP_LANES) {
    for (size_t row = 0; row + least <= rows; row += KP_LANES) {
      transpose_vectors(t, kp_min(row, rows - KP_LANES), kp_min(column, columns - KP_LANES));
    }
  }
  if (overlaps) return;
  transpose_edges(t, rows, columns, 4, KP_LANES);
  transpose_edges(t, rows, columns, 1, 4);
}
