/* Builds one instruction set's row kernels from the vector header of its file. */
#include <math.h>

#include "kernels/rowwise/rowwise.h"
#include "kernels/vec/activations.inc"

/* Independent sums, to hide the latency of adding. */
enum { SUMS = 4, SPAN = SUMS * KP_LANES };

KP_INLINE vec sum_at(const float *x, const float *residual, size_t at, size_t count, float *y) {
  vec value = vec_load_some(x + at, count);
  if (residual) {
    value += vec_load_some(residual + at, count);
    vec_store_some(y + at, value, count);
  }
  return value;
}

/* The total of x + residual. With a residual, the terms are also written to y. */
KP_INLINE float total_of(const float *x, const float *residual, size_t size, float *y) {
  vec sums[SUMS] = {0};
  size_t i = 0;
  for (; i + SPAN <= size; i += SPAN) {
    KP_UNROLL for (size_t j = 0; j < SUMS; j++) {
      sums[j] += sum_at(x, residual, i + (j * KP_LANES), KP_LANES, y);
    }
  }
  for (; i < size; i += KP_LANES) sums[0] += sum_at(x, residual, i, size - i, y);
  return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* A pass of its own: the mean of squares less the mean's square would cancel. */
KP_INLINE float squares_about(const float *x, size_t size, float mean) {
  vec sums[SUMS] = {0};
  size_t i = 0;
  for (; i + SPAN <= size; i += SPAN) {
    KP_UNROLL for (size_t j = 0; j < SUMS; j++) {
      const vec distance = vec_load(x + i + (j * KP_LANES)) - mean;
      sums[j] = vec_fma(distance, distance, sums[j]);
    }
  }
  for (; i < size; i += KP_LANES) {
    const int32_t count = size - i < KP_LANES ? (int32_t)(size - i) : KP_LANES;
    const vec distance = vec_select((vec_mask){KP_EACH_LANE(KP_GROUP_OF, 1)} < count,
                                    vec_load_some(x + i, size - i) - mean, vec_all(0));
    sums[0] = vec_fma(distance, distance, sums[0]);
  }
  return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

KP_INLINE void normalize_at(kp_normalization form, const float *x, float mean, float factor,
                            size_t at, size_t count, float *y) {
  vec value = (vec_load_some(x + at, count) - mean) * factor;
  if (form.scale) value *= vec_load_some(form.scale + at, count);
  if (form.bias) value += vec_load_some(form.bias + at, count);
  vec_store_some(y + at, value, count);
}

static void normalize(const kp_normalization *given, const float *x, const float *residual,
                      float *y) {
  const kp_normalization form = *given;
  const float size = (float)form.size;
  float total = 0;
  if (residual) {
    total = total_of(x, residual, form.size, y);
    x = y;
  } else if (form.centered) {
    total = total_of(x, NULL, form.size, y);
  }
  const float mean = form.centered ? total / size : 0;
  const float factor = 1 / sqrtf((squares_about(x, form.size, mean) / size) + form.epsilon);
  size_t i = 0;
  for (; i + KP_LANES <= form.size; i += KP_LANES) {
    normalize_at(form, x, mean, factor, i, KP_LANES, y);
  }
  if (i < form.size) normalize_at(form, x, mean, factor, i, form.size - i, y);
}

static void gate(kp_activation activation, const float *a, const float *b, size_t size, float *y) {
  for (size_t i = 0; i < size; i += KP_LANES) {
    const vec opening = activated(activation, vec_load_some(a + i, size - i));
    vec_store_some(y + i, opening * vec_load_some(b + i, size - i), size - i);
  }
}

/* y = x * cosines + partners * signs * sines, for up to `count` values from `at`. */
KP_INLINE void rotate_at(vec x, vec partners, vec signs, const float *cosines, const float *sines,
                         size_t at, size_t count, float *y) {
  const vec turned = (partners * signs) * vec_load_some(sines + at, count);
  vec_store_some(y + at, (x * vec_load_some(cosines + at, count)) + turned, count);
}

#define KP_NEIGHBOUR(i, unused) ((i) ^ 1)
#define KP_MINUS_IF_EVEN(i, unused) ((i) % 2 ? 1.0F : -1.0F)

static void rotate(const kp_rotation *form, const float *x, const float *cosines,
                   const float *sines, float *y) {
  const size_t rotated = form->rotated, half = rotated / 2;
  if (form->interleaved) {
    for (size_t i = 0; i < rotated; i += KP_LANES) {
      const vec values = vec_load_some(x + i, rotated - i);
      rotate_at(values, KP_SHUFFLE(values, values, KP_NEIGHBOUR, 0),
                (vec){KP_EACH_LANE(KP_MINUS_IF_EVEN, 0)}, cosines, sines, i, rotated - i, y);
    }
  } else {
    for (size_t i = 0; i < half; i += KP_LANES) {
      const vec first = vec_load_some(x + i, half - i);
      const vec second = vec_load_some(x + half + i, half - i);
      rotate_at(first, second, vec_all(-1), cosines, sines, i, half - i, y);
      rotate_at(second, first, vec_all(1), cosines, sines, half + i, half - i, y);
    }
  }
  memcpy(y + rotated, x + rotated, (form->size - rotated) * sizeof(float));
}

const kp_rowwise_kernels KP_DESCRIPTOR(kp_rowwise) = {
    .normalize = normalize, .gate = gate, .rotate = rotate};
