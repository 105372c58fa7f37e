/* A window that slides over an image, as convolutions and pools have it. */
#ifndef KPGEMM_DRIVER_WINDOW_H
#define KPGEMM_DRIVER_WINDOW_H

#include <stdbool.h>

#include "base/sizes.h"

/* Along one axis, tap t of output i reads input first + i * stride + t * dilation. Anything outside
 * [0, input) is padding. */
typedef struct {
  size_t input, output;
  size_t size, stride, dilation;
  ptrdiff_t first;
} kp_axis;

/* The inputs from a window's first tap to its last. */
static inline size_t kp_extent(const kp_axis *axis) {
  return ((axis->size - 1) * axis->dilation) + 1;
}

static inline ptrdiff_t kp_window_start(const kp_axis *axis, size_t output) {
  return axis->first + (ptrdiff_t)(output * axis->stride);
}

/* Whether each window is a single input, and none lies in the padding. */
static inline bool kp_reads_one_input(const kp_axis *axis) {
  return axis->size == 1 && axis->first >= 0 &&
         (size_t)kp_window_start(axis, axis->output - 1) < axis->input;
}

/* The i below `count` for which first + i * step lies in [0, size). */
static inline kp_range kp_steps_inside(ptrdiff_t first, size_t step, size_t count, size_t size) {
  kp_range inside = {0, count};
  if (first + (ptrdiff_t)((count - 1) * step) >= (ptrdiff_t)size) {
    inside.end = first < (ptrdiff_t)size ? kp_ceil_div((size_t)((ptrdiff_t)size - first), step) : 0;
  }
  if (first < 0) inside.begin = kp_min(kp_ceil_div((size_t)-first, step), inside.end);
  return inside;
}

/* The taps of one output's window that are not in the padding. */
static inline kp_range kp_taps_inside(const kp_axis *axis, size_t output) {
  return kp_steps_inside(kp_window_start(axis, output), axis->dilation, axis->size, axis->input);
}

/* The columns of one line that a run of pixels covers, where every line is `width` pixels. */
static inline kp_range kp_part_of_line(kp_range pixels, size_t line, size_t width) {
  const size_t start = line * width;
  return (kp_range){kp_max(pixels.begin, start) - start, kp_min(pixels.end - start, width)};
}

#endif
