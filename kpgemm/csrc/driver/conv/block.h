/* One block of a convolution, and the forms that compute it. */
#ifndef KPGEMM_DRIVER_CONV_BLOCK_H
#define KPGEMM_DRIVER_CONV_BLOCK_H

#include "driver/conv/tiling.h"
#include "driver/conv/view.h"
#include "driver/tasks.h"

/* For the forms that quantize x. */
typedef struct {
  char **rows, **picked_rows; /* every staged row, and those that one tap reads */
  float *scales, *picked_scales, *factors, *filter_scales;
  void *for_kernels;
  size_t point_rows; /* the rows between the points of one of Winograd's tiles */
} kp_staged_scratch;

/* A task's own memory, sized for the tiling's largest block. A form uses only some of it. */
typedef struct {
  float *patch, *widened_filters, *upright_y;
  size_t *window;
  kp_pixel_offsets *offsets;
  float *inputs, *sums;
  kp_tile_pixels *tiles;
  uintptr_t *prefetches;
  kp_staged_scratch staged;
} kp_conv_scratch;

typedef struct kp_conv_block {
  const kp_conv *conv;
  const kp_tiling *tiling;
  const kp_conv_kernels *kernels;
  kp_conv_scratch scratch;
  kp_range images;
  kp_axis rows, columns;
  size_t first_channel, channels; /* of the block's group */
  kp_range filters;
  kp_output output; /* at the block's first pixel and filter. Its rows are pixels */
  kp_steps y_steps;
  bool has_weights_at_hand;         /* the block before left them in the cache */
  const struct kp_conv_block *next; /* in this task, or NULL */
  const kp_executor *executor;      /* for a form whose threads share each block; or NULL */
  const char *arithmetic;           /* as in kp_trace; set by a form that has other than float32 */
} kp_conv_block;

static inline kp_output kp_line_output(const kp_conv_block *block, size_t image, size_t row) {
  return kp_output_at(block->output, (image * block->y_steps.image) + (row * block->y_steps.row),
                      0);
}

/* How many of the block's pixels in a row have outputs that lie evenly apart: a line's, an image's
 * or all. */
static inline size_t kp_joined_pixels(const kp_conv_block *block) {
  const kp_steps y = block->y_steps;
  const size_t line = block->columns.output, image = line * block->rows.output;
  if (image > line && line * y.column != y.row) return line;
  return image * y.column == y.image ? image * kp_length(block->images) : image;
}

/* Lists where each pixel's window starts in a patch without padding. Returns their count. */
size_t kp_list_pixels(const kp_view *patch, kp_steps y, kp_pixel_offsets *offsets);

/* The next `step` of a range, from `begin` on. */
static inline kp_range kp_step_from(size_t begin, size_t step, size_t end) {
  return (kp_range){begin, kp_min(begin + step, end)};
}

/* The block's inputs in place, for these channels of its group or as many as lie in one part of x.
 */
kp_view kp_block_inputs(const kp_conv_block *block, kp_range channels);

/* Copies the block's inputs to `patch`, channels-last and with their padding. */
kp_view kp_gather_inputs(const kp_conv_block *block, float *patch);

/* What a kernel takes at once: a strip of a block's filters, and some of its channels. */
typedef struct {
  const kp_conv_block *block;
  kp_range filters, channels;
} kp_conv_step;

static inline size_t kp_step_strip(const kp_conv_block *block) {
  const kp_conv_kernels *kernels = block->kernels;
  return kp_is_winograd(block->tiling->form) ? kernels->winograd_strip : kernels->direct_strip;
}

/* The step for the block's first filters and the channels from `channel` on. */
kp_conv_step kp_first_step(const kp_conv_block *block, size_t channel);

/* The filters change first, then the channels, then the block, which is NULL after the last. */
kp_conv_step kp_next_step(kp_conv_step step);

static inline kp_output kp_step_output(const kp_conv_step *step) {
  const size_t filter = step->filters.begin - step->block->filters.begin;
  return kp_output_at(step->block->output, filter, filter);
}

static inline bool kp_is_whole_panels(const kp_conv *conv, kp_range filters) {
  return filters.begin % KP_FILTER_PANEL == 0 &&
         filters.end <= conv->filters - (conv->filters % KP_FILTER_PANEL);
}

static inline bool kp_reads_in_place(const kp_conv *conv, kp_range filters) {
  return kp_holds_floats(conv) && kp_is_whole_panels(conv, filters);
}

/* Where a step of whole panels lies in the filter. Half-size weights count two to a float. */
kp_filter_strip kp_stored_weights(const kp_conv_step *step);

/* The step's weights: in place, or else copied to the block's scratch as whole panels of floats. */
kp_filter_strip kp_step_weights(const kp_conv_step *step);

enum { KP_MOST_PREFETCHES = 8192 };

/* What the steps after this one need, in the block's scratch. */
kp_prefetch_list kp_list_prefetches(const kp_conv_step *step);

/* The floats between the points of Winograd's scratch, where a tile has `width` at each. The odd
 * number of cache lines keeps a tile's points in different cache sets. */
static inline size_t kp_point_step(size_t tiles, size_t width) { return (tiles * width) | 16; }

kp_conv_scratch kp_lay_out_scratch(const kp_conv *conv, const kp_tiling *tiling, kp_arena *arena);

/* Applies the activation, where the block's tiles have not. */
void kp_activate_block(const kp_conv_block *block);

/* Each computes a block of its form. */
kp_status kp_run_product(kp_conv_block *block);
kp_status kp_run_direct(kp_conv_block *block);
kp_status kp_run_winograd(kp_conv_block *block);
kp_status kp_run_depthwise(kp_conv_block *block);
kp_status kp_run_staged_direct(kp_conv_block *block);
kp_status kp_run_staged_winograd(kp_conv_block *block);

/* The direct form, without kp_activate_block. */
void kp_sum_directly(const kp_conv_block *block);

#endif
