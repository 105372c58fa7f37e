/* Quantizes Winograd's tiles, with a scale for each point of each tile.
 *
 * Factors and rotation act on channels and the transform on pixels, so their order is free. They
 * come first, as there are fewer pixels than points. Neighbouring tiles share columns of pixels,
 * which are rotated and transformed downwards once. */
#include "kernels/schemes.inc"

/* The sizes of a line. They are constants in the variants for narrow layers, where loops and
 * addresses would cost as much as the arithmetic. */
typedef struct {
  x_form form;
  kp_scheme across;
  size_t interleaved, rows, depth, padded;
  bool is_narrow;
} line_shape;

KP_INLINE size_t stride_of(line_shape shape) { return kp_tile_line_stride(shape.padded); }

KP_INLINE void turn_pixel(line_shape shape, const float *x, const float *factors, float *to) {
  const kp_quantization *scheme = scheme_of(shape.form);
  size_t k = 0;
  for (; k + KP_ROTATED <= shape.depth; k += KP_ROTATED) {
    prepare_block(scheme, BLOCK_VECTORS, x + k, KP_ROTATED, factors + k, to + k, NULL);
  }
  if (k + (KP_ROTATED / 2) < shape.padded) {
    prepare_block(scheme, BLOCK_VECTORS, x + k, shape.depth - k, factors + k, to + k, NULL);
  } else if (k < shape.padded) {
    prepare_block(scheme, BLOCK_VECTORS / 2, x + k, shape.depth - k, factors + k, to + k, NULL);
  }
}

KP_INLINE void transform_down(line_shape shape, float *column) {
  const size_t stride = stride_of(shape);
  for (size_t k = 0; k < shape.padded; k += KP_LANES) {
    vec pixels[MOST_POINTS], points[MOST_POINTS];
    KP_UNROLL for (size_t i = 0; i < kp_scheme_points(shape.across); i++) {
      pixels[i] = vec_load(column + (i * stride) + k);
    }
    transform_inputs(shape.across, pixels, points);
    KP_UNROLL for (size_t i = 0; i < kp_scheme_points(shape.across); i++) {
      vec_store(column + (i * stride) + k, points[i]);
    }
  }
}

/* Writes a row of `to` for each pixel of one column that is not in the padding. */
KP_INLINE void turn_column(line_shape shape, const kp_tile_line *line, size_t column, float *to) {
  float *spare = line->scratch + ((KP_TILE_LINE_ROWS - 1) * stride_of(shape));
  size_t index = (column - line->columns.begin) * line->column_step;
  for (size_t i = line->rows.begin; i < line->rows.end; i++, index += line->row_step) {
    turn_pixel(shape, pixel_at(&line->x, index, spare), line->factors, to + (i * stride_of(shape)));
  }
}

/* One copy serves all wide layers, since it is long. */
__attribute__((noinline)) static void turn_any_column(bool rotates, const kp_tile_line *line,
                                                      size_t column, float *to) {
  const size_t depth = line->x.depth, padded = line->padded_depth;
  if (rotates)
    turn_column((line_shape){.form = BYTES, .depth = depth, .padded = padded}, line, column, to);
  if (!rotates)
    turn_column((line_shape){.form = SHORTS, .depth = depth, .padded = padded}, line, column, to);
}

/* Writes a row of `to` for each point down one column of pixels. */
KP_INLINE void prepare_column(line_shape shape, const kp_tile_line *line, size_t column,
                              float *to) {
  const bool is_inside = column >= line->columns.begin && column < line->columns.end;
  const kp_range rows = is_inside ? line->rows : (kp_range){0, 0};
  for (size_t i = 0; kp_length(rows) < shape.rows && i < shape.rows; i++) {
    if (i < rows.begin || i >= rows.end)
      memset(to + (i * stride_of(shape)), 0, shape.padded * sizeof *to);
  }
  if (!is_inside) return;
  if (shape.is_narrow) turn_column(shape, line, column, to);
  if (!shape.is_narrow) turn_any_column(scheme_of(shape.form)->rotates, line, column, to);
  if (shape.rows > 1) transform_down(shape, to);
}

/* Lane j is the largest lane of sizes[j], for j below `count`. */
KP_INLINE vec largest_of_each(const vec *sizes, int count) {
  vec peaks[KP_LANES];
  KP_UNROLL for (int i = 0; i < count; i++) peaks[i] = sizes[i];
  KP_UNROLL for (int round = 0; round < 4; round++) {
    const int apart = 1 << round;
    KP_UNROLL for (int i = 0; i < count; i++) {
      if (apart >= KP_LANES || i % (2 * apart)) continue;
      vec other = peaks[i + apart < count ? i + apart : i];
      vec_exchange(&peaks[i], &other, apart);
      peaks[i] = larger(peaks[i], other);
    }
  }
  return peaks[0];
}

/* The scales of `count` rows, one in each lane. A row that is not finite gets a NaN. */
KP_INLINE vec scales_of(const kp_quantization *scheme, const vec *peaks, const vec *squares,
                        int count, size_t depth) {
  const vec peak = largest_of_each(peaks, count);
  vec scale = larger(peak * (1 / scheme->peak), vec_all(0x1p-126F));
  if (scheme->norm) {
    vec norm = vec_add_groups(squares, count, 1);
    for (int i = 0; i < KP_LANES; i++) norm[i] = __builtin_sqrtf(norm[i]);
    /* Where the squares may have left float32's range, the peak bounds the norm. */
    const vec bound = peak * (__builtin_sqrtf((float)depth) / scheme->norm);
    const vec_mask is_usual = (peak >= LEAST_PEAK) & (peak <= MOST_PEAK);
    scale = larger(scale, vec_select(is_usual, norm * (1 / scheme->norm), bound));
  }
  return scale + (scale * 0);
}

/* Some rows of a tile's points, between their transform and their rounding. */
enum { BATCH_ROWS = KP_TILE_BATCH / MOST_POINTS };

typedef struct {
  float *values;
  size_t count, place; /* of the points, and where the first belongs in the line's `at` */
  float scales[KP_TILE_BATCH + KP_LANES], inverses[KP_TILE_BATCH + KP_LANES];
} point_batch;

KP_INLINE void transform_across(line_shape shape, float *const *columns, size_t row, float *to,
                                vec *peaks, vec *squares) {
  const size_t count = kp_scheme_points(shape.across), stride = stride_of(shape);
  KP_UNROLL for (size_t j = 0; j < count; j++) peaks[j] = squares[j] = vec_all(0);
  for (size_t k = 0; k < shape.padded; k += KP_LANES) {
    vec pixels[MOST_POINTS], points[MOST_POINTS];
    KP_UNROLL for (size_t j = 0; j < count; j++) {
      pixels[j] = vec_load(columns[j] + (row * stride) + k);
    }
    transform_inputs(shape.across, pixels, points);
    KP_UNROLL for (size_t j = 0; j < count; j++) {
      vec_store(to + (j * stride) + k, points[j]);
      if (scheme_of(shape.form)->norm) squares[j] = vec_fma(points[j], points[j], squares[j]);
      peaks[j] = larger(peaks[j], vec_abs(points[j]));
    }
  }
}

KP_INLINE void fill_batch(line_shape shape, float *const *columns, size_t row, int rows,
                          point_batch *batch) {
  const int across = (int)kp_scheme_points(shape.across), count = rows * across;
  vec peaks[KP_TILE_BATCH], squares[KP_TILE_BATCH];
  KP_UNROLL for (int i = 0; i < rows; i++) {
    const int first = i * across;
    transform_across(shape, columns, row + i, batch->values + (first * stride_of(shape)),
                     peaks + first, squares + first);
  }
  KP_UNROLL for (int j = 0; j < count; j += KP_LANES) {
    const int some = count - j < KP_LANES ? count - j : KP_LANES;
    const vec scales = scales_of(scheme_of(shape.form), peaks + j, squares + j, some, shape.padded);
    vec_store(batch->scales + j, scales);
    vec_store(batch->inverses + j, 1 / scales);
  }
  batch->count = (size_t)count;
}

KP_INLINE void round_batch(line_shape shape, const kp_tile_line *line, const point_batch *batch) {
  const size_t count = batch->count;
  const float *values = batch->values;
  for (size_t j = 0, place = batch->place; j < count; j++, place += line->point_step) {
    line->scales[place] = batch->scales[j];
    round_row(shape.form, values + (j * stride_of(shape)), shape.padded, batch->inverses[j],
              line->at[place], shape.interleaved);
  }
}

/* A batch is rounded while the next one's scales are still on their way. */
KP_INLINE void quantize_line(line_shape shape, const kp_tile_line line) {
  const size_t count = kp_scheme_points(shape.across), advance = kp_scheme_advance(shape.across);
  const size_t slot = MOST_POINTS * stride_of(shape);
  point_batch batches[2], *filling = batches, *waiting = batches + 1;
  filling->values = line.scratch + (count * slot);
  waiting->values = filling->values + (BATCH_ROWS * slot);
  waiting->count = waiting->place = 0;
  for (size_t tile = 0, prepared = 0; tile < line.tiles; tile++) {
    for (; prepared < (tile * advance) + count; prepared++) {
      prepare_column(shape, &line, prepared, line.scratch + ((uint32_t)prepared % count * slot));
    }
    float *columns[MOST_POINTS];
    KP_UNROLL for (size_t j = 0; j < count; j++) {
      columns[j] = line.scratch + ((uint32_t)((tile * advance) + j) % count * slot);
    }
    for (size_t row = 0; row < shape.rows; row += BATCH_ROWS) {
      filling->place = (row * count * line.point_step) + (tile * line.tile_step);
      if (row + BATCH_ROWS <= shape.rows) {
        fill_batch(shape, columns, row, BATCH_ROWS, filling);
      } else {
        fill_batch(shape, columns, row, 1, filling);
      }
      round_batch(shape, &line, waiting);
      point_batch *filled = filling;
      filling = waiting;
      waiting = filled;
    }
  }
  round_batch(shape, &line, waiting);
}

KP_INLINE void quantize_tiles(const kp_tile_line *line, x_form form, size_t interleaved) {
  const size_t rows = kp_scheme_points(kp_row_scheme(line->form));
  const size_t depth = line->x.depth, padded = line->padded_depth;
  const bool has_variants = KP_LANES >= 8 && line->form == KP_WINOGRAD_4X4;
  const kp_scheme across = kp_column_scheme(line->form);
  if (has_variants && depth == 16) {
    quantize_line((line_shape){form, KP_F4, interleaved, MOST_POINTS, 16, 16, true}, *line);
  } else if (has_variants && depth == 32) {
    quantize_line((line_shape){form, KP_F4, interleaved, MOST_POINTS, 32, 32, true}, *line);
  } else if (has_variants && depth == 64) {
    quantize_line((line_shape){form, KP_F4, interleaved, MOST_POINTS, 64, 64, true}, *line);
  } else if (across == KP_F4) {
    quantize_line((line_shape){form, KP_F4, interleaved, rows, depth, padded, false}, *line);
  } else if (across == KP_F2) {
    quantize_line((line_shape){form, KP_F2, interleaved, 4, depth, padded, false}, *line);
  } else {
    quantize_line((line_shape){form, KP_F2_STRIDED, interleaved, 5, depth, padded, false}, *line);
  }
}
