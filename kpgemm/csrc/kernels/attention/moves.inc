/* Moves rows into and out of a tile, one square of vectors at a time. */

KP_INLINE void square_to_tile(const float *from, size_t stride, size_t rows, size_t columns,
                              float factor, float *tile, size_t width) {
  vec square[KP_LANES];
  KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
    square[i] = i < rows ? vec_load_some(from + (i * stride), columns) * factor : vec_all(0);
  }
  vec_transpose(square, 1);
  KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
    if (i < columns) vec_store(tile + (i * width), square[i]);
  }
}

static void to_tile(kp_rows from, float factor, float *tile, size_t width) {
  for (size_t row = 0; row < from.rows; row += KP_LANES) {
    for (size_t column = 0; column < from.columns; column += KP_LANES) {
      const size_t rows = from.rows - row, columns = from.columns - column;
      const float *corner = from.data + (row * from.stride) + column;
      float *to = tile + (column * width) + row;
      if (rows >= KP_LANES && columns >= KP_LANES) {
        square_to_tile(corner, from.stride, KP_LANES, KP_LANES, factor, to, width);
      } else {
        square_to_tile(corner, from.stride, rows, columns, factor, to, width);
      }
    }
  }
}

KP_INLINE void square_from_tile(const float *tile, size_t width, vec factors, size_t queries,
                                size_t features, float *to, size_t stride) {
  vec square[KP_LANES];
  KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
    square[i] = i < features ? vec_load(tile + (i * width)) * factors : vec_all(0);
  }
  vec_transpose(square, 1);
  KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
    if (i < queries) vec_store_some(to + (i * stride), square[i], features);
  }
}

static void from_tile(const float *tile, size_t width, const float *divisors, size_t queries,
                      size_t features, float *to, size_t stride) {
  for (size_t query = 0; query < queries; query += KP_LANES) {
    const vec factor = 1 / vec_load(divisors + query);
    for (size_t feature = 0; feature < features; feature += KP_LANES) {
      const size_t rows = queries - query, columns = features - feature;
      const float *from = tile + (feature * width) + query;
      float *corner = to + (query * stride) + feature;
      if (columns >= KP_LANES) {
        square_from_tile(from, width, factor, rows, KP_LANES, corner, stride);
      } else {
        square_from_tile(from, width, factor, rows, columns, corner, stride);
      }
    }
  }
}

static void copy(kp_rows from, float *to) {
  for (size_t row = 0; row < from.rows; row++, to += from.columns) {
    const float *values = from.data + (row * from.stride);
    for (size_t i = 0; i < from.columns; i += KP_LANES) {
      vec_store_some(to + i, vec_load_some(values + i, from.columns - i), from.columns - i);
    }
  }
}
