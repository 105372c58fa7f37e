/* Winograd's way in and out: from pixels of x to points, and from sums at the points to y. */

KP_INLINE bool is_whole(kp_tile_pixels pixels, size_t rows, size_t columns) {
  return pixels.rows == (1U << rows) - 1 && pixels.columns == (1U << columns) - 1;
}

KP_INLINE bool has_pixel(kp_tile_pixels pixels, size_t row, size_t column) {
  return (pixels.rows >> row & 1) && (pixels.columns >> column & 1);
}

/* One vector of channels of one tile. With `whole`, every pixel is known to exist. */
KP_INLINE void read_vector(kp_conv_form form, kp_winograd_inputs from, kp_tile_pixels pixels,
                           bool whole, size_t count, float *to) {
  const kp_scheme down = kp_row_scheme(form), across = kp_column_scheme(form);
  const size_t rows = kp_scheme_points(down), columns = kp_scheme_points(across);
  vec halfway[MOST_POINTS][MOST_POINTS], line[MOST_POINTS];
  KP_UNROLL for (size_t i = 0; i < rows; i++) {
    KP_UNROLL for (size_t j = 0; j < columns; j++) {
      const ptrdiff_t at = pixels.corner + (ptrdiff_t)(j * from.column_step);
      line[j] = whole || has_pixel(pixels, i, j) ? vec_load_some(from.x + at, count) : vec_all(0);
    }
    transform_inputs(across, line, halfway[i]);
    pixels.corner += (ptrdiff_t)from.row_step;
    __asm__("" : "+r"(pixels.corner)); /* or the compiler keeps 36 offsets on the stack */
  }
  KP_UNROLL for (size_t j = 0; j < columns; j++) {
    vec points[MOST_POINTS];
    KP_UNROLL for (size_t i = 0; i < rows; i++) line[i] = halfway[i][j];
    transform_inputs(down, line, points);
    KP_UNROLL for (size_t i = 0; i < rows; i++) {
      float *point = to + (i * columns * from.point_step);
      vec_store(point, points[i]);
      prefetch_to_l1(address_of(point, KP_WINOGRAD_DEPTH)); /* stores miss one at a time */
    }
    to += from.point_step;
    __asm__("" : "+r"(to));
  }
}

KP_INLINE void read_tiles(kp_conv_form form, const kp_winograd_inputs *inputs) {
  const kp_winograd_inputs from = *inputs;
  for (size_t tile = 0; tile < from.tiles; tile++) {
    kp_tile_pixels pixels = from.pixels[tile];
    const bool whole = is_whole(pixels, kp_scheme_points(kp_row_scheme(form)),
                                kp_scheme_points(kp_column_scheme(form)));
    for (size_t channel = 0; channel < from.channels; channel += KP_LANES) {
      float *to = from.inputs + (tile * KP_WINOGRAD_DEPTH) + channel;
      const size_t count = from.channels - channel;
      if (count < KP_LANES) {
        read_vector(form, from, pixels, false, count, to);
      } else if (whole) {
        read_vector(form, from, pixels, true, KP_LANES, to);
      } else {
        read_vector(form, from, pixels, false, KP_LANES, to);
      }
      pixels.corner += KP_LANES;
    }
  }
}

/* The magnitudes in a tile, summed over its filters: of the largest point, and of each output. */
typedef struct {
  vec peak, outputs[MOST_OUTPUTS * MOST_OUTPUTS];
} tile_sizes;

/* The pixels that make F4's point at a or -b large do the same to its twin at -a or b. */
KP_INLINE bool is_watched(kp_scheme scheme, size_t point) {
  return scheme != KP_F4 || (point != 2 && point != 3);
}

/* `sizes` may be NULL. */
KP_INLINE void write_vector(kp_conv_form form, const kp_winograd_outputs *tile, size_t filter,
                            bool whole, size_t count, tile_sizes *sizes) {
  const kp_scheme down = kp_row_scheme(form), across = kp_column_scheme(form);
  const size_t columns = kp_scheme_outputs(across);
  const size_t point_step = tile->point_step, column_step = tile->column_step;
  const kp_tile_pixels pixels = tile->pixels;
  const float *sums = tile->sums + filter;
  vec halfway[MOST_POINTS][MOST_OUTPUTS], line[MOST_POINTS], peak = vec_all(0);
  KP_UNROLL for (size_t i = 0; i < kp_scheme_points(down); i++) {
    vec size = vec_all(0);
    KP_UNROLL for (size_t j = 0; j < kp_scheme_points(across); j++) {
      line[j] = vec_load(sums + (j * point_step));
      if (!is_watched(down, i) || !is_watched(across, j)) continue;
      size = j ? vec_at_least(size, vec_abs(line[j])) : vec_abs(line[j]);
    }
    if (is_watched(down, i)) peak = vec_at_least(peak, size);
    transform_sums(across, line, halfway[i]);
    sums += kp_scheme_points(across) * point_step;
    __asm__("" : "+r"(sums));
  }
  if (sizes) sizes->peak += peak;
  const kp_output to = kp_output_at(tile->output, (size_t)pixels.corner + filter, filter);
  KP_UNROLL for (size_t j = 0; j < columns; j++) {
    vec outputs[MOST_OUTPUTS];
    KP_UNROLL for (size_t i = 0; i < kp_scheme_points(down); i++) line[i] = halfway[i][j];
    transform_sums(down, line, outputs);
    KP_UNROLL for (size_t i = 0; i < kp_scheme_outputs(down); i++) {
      const bool exists = whole || has_pixel(pixels, i, j);
      if (sizes) sizes->outputs[(i * columns) + j] += exists ? vec_abs(outputs[i]) : peak;
      if (whole || !exists) continue;
      finish(kp_output_at(to, (i * to.stride) + (j * column_step), 0),
             (output_shape){1, 1, count, count, NULL}, &outputs[i]);
    }
    if (!whole) continue;
    finish(kp_output_at(to, j * column_step, 0),
           (output_shape){kp_scheme_outputs(down), 1, count, count, NULL}, outputs);
  }
}

/* Every output gets a share of the rounding errors at the points, whichever pixels made those
 * large. While no point is more than this many times an output, the output's error stays under
 * 1e-4 of its size. On photographs, the ratio is about 10 and seldom over 50. */
enum { MOST_POINT_RATIO = 128 };

/* False too if a size is not finite. */
KP_INLINE bool is_accurate(kp_conv_form form, const tile_sizes *sizes) {
  const size_t outputs =
      kp_scheme_outputs(kp_row_scheme(form)) * kp_scheme_outputs(kp_column_scheme(form));
  const float least = vec_sum(sizes->peak) / MOST_POINT_RATIO;
  vec faults = vec_all(0);
  KP_UNROLL for (size_t i = 0; i < outputs; i += KP_LANES) {
    const vec each = vec_add_groups(sizes->outputs + i, (int)kp_min(outputs, KP_LANES), 1);
    faults += vec_select((each >= least) & (each < __builtin_inff()), vec_all(0), vec_all(1));
  }
  return vec_sum(faults) == 0;
}

KP_INLINE void write_vectors(kp_conv_form form, const kp_winograd_outputs *tile,
                             tile_sizes *sizes) {
  const bool whole = is_whole(tile->pixels, kp_scheme_outputs(kp_row_scheme(form)),
                              kp_scheme_outputs(kp_column_scheme(form)));
  for (size_t filter = 0; filter < tile->filters; filter += KP_LANES) {
    const size_t count = tile->filters - filter;
    if (whole && count >= KP_LANES) {
      write_vector(form, tile, filter, true, KP_LANES, sizes);
    } else if (whole) {
      write_vector(form, tile, filter, true, count, sizes);
    } else {
      write_vector(form, tile, filter, false, count, sizes);
    }
  }
}

KP_INLINE bool write_tile(kp_conv_form form, const kp_winograd_outputs *tile) {
  tile_sizes sizes;
  sizes.peak = vec_all(0);
  KP_UNROLL for (size_t i = 0; i < (size_t)MOST_OUTPUTS * MOST_OUTPUTS; i++) {
    sizes.outputs[i] = vec_all(0);
  }
  write_vectors(form, tile, &sizes);
  return is_accurate(form, &sizes);
}
