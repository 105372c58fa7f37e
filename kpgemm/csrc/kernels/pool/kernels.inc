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

static void blend(const kp_blend *shared, float *y) {
  const kp_blend from = *shared; /* which stores through y cannot be suspected of changing */
  for (size_t channel = 0; channel < from.channels; channel += KP_LANES) {
    const size_t count = from.channels - channel;
    vec sum = vec_all(0);
    KP_UNROLL for (size_t i = 0; i < 4; i++) {
      sum = vec_fma(vec_load_some(from.x[i] + channel, count), vec_all(from.shares[i]), sum);
    }
    vec_store_some(y + channel, sum, count);
  }
}

const kp_pool_kernels KP_DESCRIPTOR(kp_pool) = {largest, scaled_sum, blend};
