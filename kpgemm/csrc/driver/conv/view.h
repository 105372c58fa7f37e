/* The part of x that a block reads: in place, or staged in scratch with its padding written out. */
#ifndef KPGEMM_DRIVER_CONV_VIEW_H
#define KPGEMM_DRIVER_CONV_VIEW_H

#include "driver/window.h"

/* The floats between neighbours along each axis. */
typedef struct {
  size_t image, row, column, channel;
} kp_steps;

static inline kp_steps kp_dense_steps(size_t rows, size_t columns, size_t channels,
                                      bool channels_first) {
  const size_t image = rows * columns * channels;
  return channels_first ? (kp_steps){image, columns, 1, rows * columns}
                        : (kp_steps){image, columns * channels, channels, 1};
}

/* The axes' outputs are those of the block. */
typedef struct {
  const float *x;
  kp_steps steps;
  size_t images, channels;
  kp_axis rows, columns;
} kp_view;

/* For a view whose first window does not start in the padding. */
static inline const float *kp_first_input(const kp_view *view) {
  return view->x + ((size_t)view->rows.first * view->steps.row) +
         ((size_t)view->columns.first * view->steps.column);
}

/* The inputs that are staged for `outputs` outputs: all that their windows span, or where a long
 * stride or dilation skips most of those, one run for each tap. */
static inline size_t kp_patch_length(const kp_axis *axis, size_t outputs) {
  return kp_min(((outputs - 1) * axis->stride) + kp_extent(axis), outputs * axis->size);
}

/* An axis is staged as runs of `length` inputs that lie `step` apart. Run i starts at tap i. */
typedef struct {
  size_t runs, length, step;
  kp_axis staged; /* the same windows, over the runs one after another */
} kp_axis_runs;

kp_axis_runs kp_runs_of(const kp_axis *axis);

static inline ptrdiff_t kp_run_start(const kp_axis *axis, size_t run) {
  return axis->first + (ptrdiff_t)(run * axis->dilation);
}

/* Copies the view to `patch`, and returns the same windows over that copy, none in the padding. */
kp_view kp_stage(const kp_view *view, bool channels_first, float *patch);

/* The same, channels-last, in a patch whose pixels are `width` floats. */
kp_view kp_stage_among(const kp_view *view, size_t width, float *patch);

/* The same, channels-last, for the filters of a depthwise layer that has `repeats` of them for each
 * channel: a filter gets its own copy of the channel that it reads. The view starts at the first
 * filter's channel. */
kp_view kp_stage_repeated(const kp_view *view, kp_range filters, size_t repeats, float *patch);

#endif
