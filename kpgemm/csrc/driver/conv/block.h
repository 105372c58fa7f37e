/* One block of a convolution, and the forms that compute it. */
#ifndef KPGEMM_DRIVER_CONV_BLOCK_H
#define KPGEMM_DRIVER_CONV_BLOCK_H

#include "driver/conv/tiling.h"
#include "driver/conv/view.h"

/* A task's own memory, sized for the tiling's largest block. A form uses only some of it. */
typedef struct {
  float *patch, *widened_filters, *upright_y;
  size_t *window;
  kp_pixel_offsets *offsets;
  float *inputs, *sums;
  kp_tile_pixels *tiles;
} kp_conv_scratch;

typedef struct {
  const kp_conv *conv;
  const kp_tiling *tiling;
  const kp_conv_kernels *kernels;
  kp_conv_scratch scratch;
  kp_view x;      /* in place, with the channels of the block's group */
  kp_view next_x; /* that of the block after it, or of no images */
  kp_range filters;
  kp_conv_output output; /* at the block's first pixel and filter; channels-last */
  kp_steps y_steps;
} kp_conv_block;

static inline kp_conv_output kp_output_at(kp_conv_output output, size_t offset, size_t filter) {
  output.y += offset + filter;
  if (output.addend) output.addend += offset + filter;
  if (output.bias) output.bias += filter;
  return output;
}

/* The next `step` of a range, from `begin` on. */
static inline kp_range kp_step_from(size_t begin, size_t step, size_t end) {
  return (kp_range){begin, kp_min(begin + step, end)};
}

/* The weights of some filters and channels as whole panels: in place, or else copied to the block's
 * scratch and widened with zeros. */
kp_filter_strip kp_block_strip(const kp_conv_block *block, kp_range filters, kp_range channels);

/* How far the weights of the block's next step lie from this one's; 0 if not both are in place. */
ptrdiff_t kp_next_strip(const kp_conv_block *block, kp_range filters, kp_range channels);

/* The floats between the points of Winograd's scratch, where a tile has `width` at each. The odd
 * number of cache lines keeps a tile's points in different cache sets. */
static inline size_t kp_point_step(size_t tiles, size_t width) { return (tiles * width) | 16; }

size_t kp_conv_scratch_bytes(const kp_conv *conv, const kp_tiling *tiling,
                             const kp_conv_kernels *kernels);
kp_conv_scratch kp_lay_out_scratch(const kp_conv *conv, const kp_tiling *tiling,
                                   const kp_conv_kernels *kernels, void *memory);

/* Does not clamp. Gives the arithmetic that ran, as the trace has it. */
kp_status kp_run_product(const kp_conv_block *block, kp_activation activation,
                         const kp_executor *executor, const char **arithmetic);
void kp_run_direct(const kp_conv_block *block);
void kp_run_winograd(const kp_conv_block *block);
void kp_run_depthwise(const kp_conv_block *block);

#endif
