/* Quantizes Winograd's tiles, with a scale for each point of each tile.
 *
 * Factors and rotation act on channels and the transform on pixels, so their order is free. They
 * come first, as there are fewer pixels than points. Neighbouring tiles share columns of pixels,
 * which are rotated and transformed downwards once. */
#include "kernels/schemes.inc"

KP_INLINE void turn_pixel(const kp_quantization *scheme, const kp_tile_line *line, const float *x,
                          float *to) {
  const size_t depth = line->depth, padded = line->padded_depth;
  const float *factors = line->factors;
  size_t k = 0;
  for (; k + KP_ROTATED <= depth; k += KP_ROTATED) {
    prepare_block(scheme, BLOCK_VECTORS, x + k, KP_ROTATED, factors + k, to + k, NULL);
  }
  if (k + (KP_ROTATED / 2) < padded) {
    prepare_block(scheme, BLOCK_VECTORS, x + k, depth - k, factors + k, to + k, NULL);
  } else if (k < padded) {
    prepare_block(scheme, BLOCK_VECTORS / 2, x + k, depth - k, factors + k, to + k, NULL);
  }
}

KP_INLINE void transform_down(kp_scheme down, size_t depth, size_t stride, float *column) {
  for (size_t k = 0; k < depth; k += KP_LANES) {
    vec pixels[MOST_POINTS], points[MOST_POINTS];
    KP_UNROLL for (size_t i = 0; i < kp_scheme_points(down); i++) {
      pixels[i] = vec_load(column + (i * stride) + k);
    }
    transform_inputs(down, pixels, points);
    KP_UNROLL for (size_t i = 0; i < kp_scheme_points(down); i++) {
      vec_store(column + (i * stride) + k, points[i]);
    }
  }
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

/* One row of a tile's points, between their transform and their rounding. */
typedef struct {
  float *values;
  size_t place; /* of the first in the line's `at` */
  float scales[2 * KP_LANES], inverses[2 * KP_LANES];
} point_row;

KP_INLINE void transform_across(const kp_quantization *scheme, kp_scheme across,
                                float *const *columns, size_t offset, size_t depth, size_t stride,
                                point_row *to) {
  const int count = (int)kp_scheme_points(across);
  float *values = to->values;
  vec peaks[MOST_POINTS] = {{0}}, squares[MOST_POINTS] = {{0}};
  for (size_t k = 0; k < depth; k += KP_LANES) {
    vec pixels[MOST_POINTS], points[MOST_POINTS];
    KP_UNROLL for (int j = 0; j < count; j++) pixels[j] = vec_load(columns[j] + offset + k);
    transform_inputs(across, pixels, points);
    KP_UNROLL for (int j = 0; j < count; j++) {
      vec_store(values + (j * stride) + k, points[j]);
      peaks[j] = larger(peaks[j], vec_abs(points[j]));
      if (scheme->norm) squares[j] = vec_fma(points[j], points[j], squares[j]);
    }
  }
  KP_UNROLL for (int j = 0; j < count; j += KP_LANES) {
    const int some = count - j < KP_LANES ? count - j : KP_LANES;
    const vec scales = scales_of(scheme, peaks + j, squares + j, some, depth);
    vec_store(to->scales + j, scales);
    vec_store(to->inverses + j, 1 / scales);
  }
}

KP_INLINE void round_points(const kp_tile_line *line, x_form form, size_t interleaved,
                            const point_row *row, size_t count, size_t stride) {
  for (size_t j = 0, place = row->place; j < count; j++, place += line->point_step) {
    line->scales[place] = row->scales[j];
    round_row(form, row->values + (j * stride), line->padded_depth, row->inverses[j],
              line->at[place], interleaved);
  }
}

/* Writes a row of `to` for each point down one column of pixels. */
KP_INLINE void prepare_column(const kp_quantization *scheme, kp_scheme across,
                              const kp_tile_line *line, size_t column, size_t stride, float *to) {
  const size_t rows = kp_scheme_points(kp_row_scheme(line->form));
  const bool is_inside = column >= line->columns.begin && column < line->columns.end;
  const size_t offset = (column - line->columns.begin) * line->column_step;
  for (size_t i = 0; i < rows; i++) {
    if (is_inside && line->rows[i]) {
      turn_pixel(scheme, line, line->rows[i] + offset, to + (i * stride));
    } else {
      memset(to + (i * stride), 0, line->padded_depth * sizeof *to);
    }
  }
  if (is_inside && rows > 1) transform_down(across, line->padded_depth, stride, to);
}

/* A row of points is rounded while the next one's scales are still on their way. */
KP_INLINE void quantize_line(const kp_tile_line line, kp_scheme across, x_form form,
                             size_t interleaved) {
  const kp_quantization *scheme = scheme_of(form);
  const size_t count = kp_scheme_points(across), advance = kp_scheme_advance(across);
  const size_t rows = kp_scheme_points(kp_row_scheme(line.form));
  const size_t stride = kp_tile_line_stride(line.padded_depth), slot = MOST_POINTS * stride;
  point_row waiting[2] = {{.values = line.scratch + (count * slot)},
                          {.values = line.scratch + ((count + 1) * slot)}};
  size_t prepared = 0, made = 0;
  for (size_t tile = 0; tile < line.tiles; tile++) {
    for (; prepared < (tile * advance) + count; prepared++) {
      prepare_column(scheme, across, &line, prepared, stride,
                     line.scratch + (prepared % count * slot));
    }
    float *columns[MOST_POINTS];
    KP_UNROLL for (size_t j = 0; j < count; j++) {
      columns[j] = line.scratch + (((tile * advance) + j) % count * slot);
    }
    for (size_t i = 0; i < rows; i++, made++) {
      point_row *row = &waiting[made % 2];
      row->place = (i * count * line.point_step) + (tile * line.tile_step);
      transform_across(scheme, across, columns, i * stride, line.padded_depth, stride, row);
      if (made) round_points(&line, form, interleaved, &waiting[1 - (made % 2)], count, stride);
    }
  }
  if (made) round_points(&line, form, interleaved, &waiting[1 - (made % 2)], count, stride);
}

KP_INLINE void quantize_tiles(const kp_tile_line *line, x_form form, size_t interleaved) {
  const kp_scheme across = kp_column_scheme(line->form);
  if (across == KP_F4) quantize_line(*line, KP_F4, form, interleaved);
  if (across == KP_F2) quantize_line(*line, KP_F2, form, interleaved);
  if (across == KP_F2_STRIDED) quantize_line(*line, KP_F2_STRIDED, form, interleaved);
}
