#include <math.h>

#include "kernels/pool/pool.h"

/* Enough chains of additions or comparisons to keep the loads busy. */
enum { MOST_VECTORS = 4 };

KP_INLINE vec combined(bool largest, vec so_far, vec value) {
  if (!largest) return so_far + value;
  return vec_select(value != value, value,
                    vec_at_least(so_far, value));  // NOLINT(*-redundant-expression)
}

/* Each row is summed by itself, which keeps the rounding error of a whole image's sum small. */
KP_INLINE void reduce_vectors(bool largest, const kp_pool_window *window, float scale, float *y,
                              size_t channel, size_t vectors, size_t count) {
  vec total[MOST_VECTORS], line[MOST_VECTORS];
  KP_UNROLL for (size_t j = 0; j < vectors; j++) total[j] = vec_all(largest ? -INFINITY : 0);
  for (size_t row = 0; row < window->rows; row++) {
    KP_UNROLL for (size_t j = 0; j < vectors; j++) line[j] = largest ? total[j] : vec_all(0);
    for (size_t column = 0; column < window->columns; column++) {
      const float *x = window->x + (row * window->row_step) + (column * window->column_step);
      KP_UNROLL for (size_t j = 0; j < vectors; j++) {
        line[j] = combined(largest, line[j], vec_load_some(x + channel + (j * KP_LANES), count));
      }
    }
    KP_UNROLL for (size_t j = 0; j < vectors; j++) total[j] =
        largest ? line[j] : total[j] + line[j];
  }
  KP_UNROLL for (size_t j = 0; j < vectors; j++) {
    vec_store_some(y + channel + (j * KP_LANES), largest ? total[j] : total[j] * scale, count);
  }
}

KP_INLINE void reduce(bool largest, const kp_pool_window *window, float scale, float *y) {
  const size_t channels = window->channels, most = (size_t)MOST_VECTORS * KP_LANES;
  size_t channel = 0;
  for (; channel + most <= channels; channel += most) {
    reduce_vectors(largest, window, scale, y, channel, MOST_VECTORS, KP_LANES);
  }
  for (; channel + (most / 2) <= channels; channel += most / 2) {
    reduce_vectors(largest, window, scale, y, channel, MOST_VECTORS / 2, KP_LANES);
  }
  for (; channel < channels; channel += KP_LANES) {
    reduce_vectors(largest, window, scale, y, channel, 1, channels - channel);
  }
}

static void largest(const kp_pool_window *window, float *y) { reduce(true, window, 1, y); }

static void scaled_sum(const kp_pool_window *window, float scale, float *y) {
  reduce(false, window, scale, y);
}

/* These copy the row, which stores through y then cannot be suspected of changing. */
static void blend(const kp_resized_row *shared, float *y) {
  const kp_resized_row row = *shared;
  const float down = row.share_below, up = 1 - down;
  for (size_t pixel = 0; pixel < row.pixels; pixel++, y += row.channels) {
    const kp_neighbours across = row.across[pixel];
    const size_t left = across.before * row.channels, right = across.after * row.channels;
    const float *x[] = {row.above + left, row.above + right, row.below + left, row.below + right};
    const float back = 1 - across.share;
    const float shares[] = {up * back, up * across.share, down * back, down * across.share};
    for (size_t channel = 0; channel < row.channels; channel += KP_LANES) {
      const size_t count = row.channels - channel;
      vec sum = vec_all(0);
      KP_UNROLL for (size_t i = 0; i < 4; i++) {
        sum = vec_fma(vec_load_some(x[i] + channel, count), vec_all(shares[i]), sum);
      }
      vec_store_some(y + channel, sum, count);
    }
  }
}

static void pick(const kp_resized_row *shared, float *y) {
  const kp_resized_row row = *shared;
  for (size_t pixel = 0; pixel < row.pixels; pixel++, y += row.channels) {
    const float *x = row.above + (row.across[pixel].before * row.channels);
    for (size_t channel = 0; channel < row.channels; channel += KP_LANES) {
      const size_t count = row.channels - channel;
      vec_store_some(y + channel, vec_load_some(x + channel, count), count);
    }
  }
}

enum { PIXELS_AT_ONCE = 8 };

/* Adds a few pixels to the `seen` before them, by the formula of Chan, Golub and LeVeque. That
 * reads x once, and yet does not cancel as the mean of squares less the mean's square would. */
KP_INLINE void add_to_spread(const float *x, size_t pixels, size_t seen, size_t channels,
                             float *y) {
  const float share = (float)pixels / (float)(seen + pixels), weight = share * (float)seen;
  for (size_t channel = 0; channel < channels; channel += KP_LANES) {
    const size_t count = channels - channel;
    vec values[PIXELS_AT_ONCE], total = vec_all(0), squares = vec_all(0);
    KP_UNROLL for (size_t i = 0; i < pixels; i++) {
      prefetch_to_l2((uintptr_t)(x + (i * channels) + channel) +
                     (sizeof *x * 2 * PIXELS_AT_ONCE * channels));
      total += values[i] = vec_load_some(x + (i * channels) + channel, count);
    }
    vec mean = total * (1 / (float)pixels);
    KP_UNROLL for (size_t i = 0; i < pixels; i++) {
      squares = vec_fma(values[i] - mean, values[i] - mean, squares);
    }
    if (seen) {
      const vec old_mean = vec_load_some(y + channel, count), change = mean - old_mean;
      mean = vec_fma(change, vec_all(share), old_mean);
      squares =
          vec_fma(change * weight, change, squares) + vec_load_some(y + channels + channel, count);
    }
    vec_store_some(y + channel, mean, count);
    vec_store_some(y + channels + channel, squares, count);
  }
}

static void spread(const float *x, size_t pixels, size_t channels, float *y) {
  size_t seen = 0;
  for (; seen + PIXELS_AT_ONCE <= pixels; seen += PIXELS_AT_ONCE) {
    add_to_spread(x + (seen * channels), PIXELS_AT_ONCE, seen, channels, y);
  }
  for (; seen < pixels; seen++) add_to_spread(x + (seen * channels), 1, seen, channels, y);
}

const kp_pool_kernels KP_DESCRIPTOR(kp_pool) = {largest, scaled_sum, blend, pick, spread};
