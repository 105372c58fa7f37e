/* What each instruction set offers the convolution's driver. Images are channels-last here, and
 * every step and offset counts floats. */
#ifndef KPGEMM_KERNELS_CONV_CONV_H
#define KPGEMM_KERNELS_CONV_CONV_H

#include <stdint.h>

#include "base/sizes.h"
#include "kernels/family.h"
#include "kernels/forms.h"
#include "kernels/output.h"

/* The filters in a panel, and the input channels in one step of Winograd's forms. */
enum { KP_FILTER_PANEL = 16, KP_WINOGRAD_DEPTH = 32 };

/* A run of whole panels. The weights of channel c at tap t start at t * tap_step + c * 16. */
typedef struct {
  const float *data;
  size_t panel_step, tap_step;
} kp_filter_strip;

/* The floats in one piece of memory to prefetch. */
enum { KP_PREFETCH_PIECE = 32 };

/* Addresses of pieces that are needed soon. A kernel spreads them evenly over its work. */
typedef struct {
  uintptr_t *pieces;
  size_t count;
} kp_prefetch_list;

/* Where a pixel's window starts in x, and where its filters start in y. */
typedef struct {
  size_t x, y;
} kp_pixel_offsets;

/* The direct form for one strip of filters. The sum runs over `runs` runs of `depth` neighbouring
 * weights, a tap_step apart; `window` holds the offset in x that goes with each weight. */
typedef struct {
  size_t pixels, filters, runs, depth;
  const kp_pixel_offsets *offsets;
  const float *x;
  const size_t *window;
  bool in_eights; /* the offsets come in eights that are neighbours */
  kp_filter_strip strip;
  kp_prefetch_list soon;
  kp_output output;
} kp_direct_step;

/* A tile's pixels in x or y. Bit i of `rows` and of `columns` is set where that row or column
 * exists. The corner may lie in the padding, and its offset is then negative. */
typedef struct {
  ptrdiff_t corner;
  uint32_t rows, columns;
} kp_tile_pixels;

/* Transformed inputs are held as (point, tile, KP_WINOGRAD_DEPTH), and the sums of each strip of
 * filters as (point, tile, filter), widened to whole panels. */
typedef struct {
  size_t tiles, channels;
  const kp_tile_pixels *pixels;
  const float *x;
  size_t row_step, column_step;
  float *inputs;
  size_t point_step;
} kp_winograd_inputs;

/* Transforms a strip of filters, and adds its products with the inputs to the sums. */
typedef struct {
  size_t tiles, channels, filters;
  kp_filter_strip strip;
  const float *next_weights; /* to prefetch; laid out like the strip */
  kp_prefetch_list soon;
  const float *inputs;
  float *sums;
  size_t input_point_step, sum_point_step;
  bool starts; /* the sums hold nothing yet */
} kp_winograd_step;

typedef struct {
  size_t filters;
  kp_tile_pixels pixels;
  const float *sums;
  size_t point_step;
  kp_output output; /* whose stride is between the tile's rows */
  size_t column_step;
} kp_winograd_outputs;

typedef struct {
  void (*read_tiles)(const kp_winograd_inputs *inputs);
  void (*multiply)(const kp_winograd_step *step);
  /* Returns false if the tile must be computed again in another form: a sum is NaN or infinite, or
   * some output is so much smaller than the rest that their rounding errors would swamp it. */
  bool (*write_tile)(const kp_winograd_outputs *outputs);
  void (*write_unchecked)(const kp_winograd_outputs *outputs);
} kp_winograd_kernels;

/* One row of a depthwise convolution's output. Its windows cover `rows` rows of x from `x` on, and
 * the strip starts at the first of those rows' taps. */
typedef struct {
  size_t pixels, channels, rows;
  size_t size, stride, dilation; /* along the row */
  ptrdiff_t first_column;        /* of the first window; negative in the padding */
  size_t columns;                /* in x */
  const float *x;
  size_t row_step, column_step;
  kp_filter_strip strip;
  kp_output output;
} kp_depthwise_row;

/* Copies each of a line's windows to a row of its own. A window is rows x columns runs of `length`
 * floats. Both x and the copy have room for KP_UNFOLDING_SLACK floats after their last. */
enum { KP_UNFOLDING_SLACK = 16 };

typedef struct {
  size_t windows, rows, columns, length;
  const float *x;
  size_t window_step, row_step, column_step;
  float *to;
} kp_unfolding;

typedef struct {
  size_t lanes;
  size_t direct_strip, winograd_strip; /* the most filters in a step: whole panels */
  void (*direct)(const kp_direct_step *step);
  kp_winograd_kernels winograd[KP_DIRECT];
  void (*depthwise)(const kp_depthwise_row *row);
  void (*unfold)(const kp_unfolding *line);
} kp_conv_kernels;

KP_DECLARE_FAMILY(kp_conv_kernels, kp_conv);

#endif
