/* Depthwise convolution: vectors run over the channels, and a tile holds neighbouring pixels of
 * one row. The padding is multiplied as zeros or left out, which is the same for finite weights. */

enum { MOST_FIXED_SIZE = 7 };

/* A window along the row. Its size is a constant, or 0 where only the row's fields tell. */
typedef struct {
  size_t size, stride;
} fixed_window;

/* With `inside`, the column is known to exist. */
KP_INLINE vec load_column(const kp_depthwise_row *row, const float *x, ptrdiff_t column,
                          bool inside, size_t count) {
  if (!inside && (size_t)column >= row->columns) return vec_all(0);
  return vec_load_some(x + (column * (ptrdiff_t)row->column_step), count);
}

/* Each pixel of x is loaded once, and meets every tap that it lies under. */
KP_INLINE void add_fixed_taps(const kp_depthwise_row *row, fixed_window window, const float *x,
                              const float *w, ptrdiff_t first, bool inside, size_t count,
                              size_t pixels, vec *sums) {
  vec weights[MOST_FIXED_SIZE];
  KP_UNROLL for (size_t s = 0; s < window.size; s++) {
    weights[s] = vec_load(w + (s * row->strip.tap_step));
  }
  ptrdiff_t at = first * (ptrdiff_t)row->column_step;
  KP_UNROLL for (size_t column = 0; column < ((pixels - 1) * window.stride) + window.size;
                 column++) {
    const bool exists = inside || (size_t)first + column < row->columns;
    const vec value = exists ? vec_load_some(x + at, count) : vec_all(0);
    at += (ptrdiff_t)row->column_step;
    __asm__("" : "+r"(at)); /* or the compiler keeps every column's offset on the stack */
    KP_UNROLL for (size_t s = 0; s < window.size; s++) {
      const size_t i = (column - s) / window.stride;
      if (column >= s && (column - s) % window.stride == 0 && i < pixels) {
        sums[i] = vec_accumulate(value, weights[s], sums[i]);
      }
    }
  }
}

KP_INLINE void add_any_taps(const kp_depthwise_row *row, const float *x, const float *w,
                            ptrdiff_t first, bool inside, size_t count, size_t pixels, vec *sums) {
  for (size_t s = 0; s < row->size; s++, first += (ptrdiff_t)row->dilation) {
    const vec weight = vec_load(w + (s * row->strip.tap_step));
    KP_UNROLL for (size_t i = 0; i < pixels; i++) {
      const vec value = load_column(row, x, first + (ptrdiff_t)(i * row->stride), inside, count);
      sums[i] = vec_accumulate(value, weight, sums[i]);
    }
  }
}

/* Computes KP_DEPTHWISE_PIXELS pixels from `pixel` on, and stores those that exist. */
KP_INLINE void depthwise_vector(const kp_depthwise_row *row, fixed_window window, size_t pixel,
                                size_t channel, bool inside, size_t count) {
  const ptrdiff_t first = row->first_column + (ptrdiff_t)(pixel * row->stride);
  const float *w = row->strip.data + strip_offset(row->strip.panel_step, channel / KP_LANES);
  vec sums[KP_DEPTHWISE_PIXELS];
  KP_UNROLL for (size_t i = 0; i < KP_DEPTHWISE_PIXELS; i++) sums[i] = vec_all(0);
  for (size_t r = 0; r < row->rows; r++) {
    const float *x = row->x + (r * row->row_step) + channel;
    const float *taps = w + (r * row->size * row->strip.tap_step);
    if (window.size) {
      add_fixed_taps(row, window, x, taps, first, inside, count, KP_DEPTHWISE_PIXELS, sums);
    } else {
      add_any_taps(row, x, taps, first, inside, count, KP_DEPTHWISE_PIXELS, sums);
    }
  }
  const size_t stride = row->output.stride;
  const kp_output to = kp_output_at(row->output, (pixel * stride) + channel, channel);
  if (inside || pixel + KP_DEPTHWISE_PIXELS <= row->pixels) {
    finish(to, (output_shape){KP_DEPTHWISE_PIXELS, 1, count, count, NULL}, sums);
    return;
  }
  KP_UNROLL for (size_t i = 0; i < KP_DEPTHWISE_PIXELS; i++) {
    if (pixel + i >= row->pixels) break;
    finish(kp_output_at(to, i * stride, 0), (output_shape){1, 1, count, count, NULL}, &sums[i]);
  }
}

KP_INLINE void depthwise_tiles(const kp_depthwise_row *shared, fixed_window window) {
  const kp_depthwise_row row = *shared; /* which stores through y cannot be suspected of changing */
  const size_t span = ((KP_DEPTHWISE_PIXELS - 1) * row.stride) + ((row.size - 1) * row.dilation);
  const size_t whole = row.channels - (row.channels % KP_LANES);
  for (size_t pixel = 0; pixel < row.pixels; pixel += KP_DEPTHWISE_PIXELS) {
    const ptrdiff_t first = row.first_column + (ptrdiff_t)(pixel * row.stride);
    const bool inside = first >= 0 && (size_t)first + span < row.columns &&
                        pixel + KP_DEPTHWISE_PIXELS <= row.pixels;
    for (size_t channel = 0; channel < whole; channel += KP_LANES) {
      if (inside) {
        depthwise_vector(&row, window, pixel, channel, true, KP_LANES);
      } else {
        depthwise_vector(&row, window, pixel, channel, false, KP_LANES);
      }
    }
    if (whole < row.channels) {
      depthwise_vector(&row, window, pixel, whole, false, row.channels % KP_LANES);
    }
  }
}

// clang-format off
static void three_1(const kp_depthwise_row *row) { depthwise_tiles(row, (fixed_window){3, 1}); }
static void three_2(const kp_depthwise_row *row) { depthwise_tiles(row, (fixed_window){3, 2}); }
static void five_1(const kp_depthwise_row *row) { depthwise_tiles(row, (fixed_window){5, 1}); }
static void five_2(const kp_depthwise_row *row) { depthwise_tiles(row, (fixed_window){5, 2}); }
static void seven_1(const kp_depthwise_row *row) { depthwise_tiles(row, (fixed_window){7, 1}); }
static void any_window(const kp_depthwise_row *row) { depthwise_tiles(row, (fixed_window){0, 0}); }
// clang-format on

static void depthwise(const kp_depthwise_row *row) {
  static __typeof__(any_window) *const by_size_and_stride[MOST_FIXED_SIZE + 1][3] = {
      [3] = {NULL, three_1, three_2}, [5] = {NULL, five_1, five_2}, [7] = {NULL, seven_1}};
  const bool is_listed = row->dilation == 1 && row->size <= MOST_FIXED_SIZE && row->stride <= 2 &&
                         by_size_and_stride[row->size][row->stride];
  (is_listed ? by_size_and_stride[row->size][row->stride] : any_window)(row);
}
