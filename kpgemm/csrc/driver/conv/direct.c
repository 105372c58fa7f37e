/* The direct form: stages a few channels of the block's patch, and slides the filters over it. */
#include <math.h>

#include "driver/conv/block.h"

static size_t list_pixels(const kp_view *patch, kp_steps y, kp_pixel_offsets *offsets) {
  const size_t row_step = patch->rows.stride * patch->steps.row;
  const size_t column_step = patch->columns.stride * patch->steps.column;
  size_t count = 0;
  for (size_t image = 0; image < patch->images; image++) {
    for (size_t row = 0; row < patch->rows.output; row++) {
      kp_pixel_offsets at = {(image * patch->steps.image) + (row * row_step),
                             (image * y.image) + (row * y.row)};
      for (size_t column = 0; column < patch->columns.output; column++) {
        offsets[count++] = at;
        at.x += column_step;
        at.y += y.column;
      }
    }
  }
  return count;
}

/* The offsets within a window, in the order of the filter's weights. */
static void list_window(const kp_view *patch, size_t *window) {
  for (size_t r = 0; r < patch->rows.size; r++) {
    for (size_t s = 0; s < patch->columns.size; s++) {
      const size_t tap = (r * patch->rows.dilation * patch->steps.row) +
                         (s * patch->columns.dilation * patch->steps.column);
      for (size_t c = 0; c < patch->channels; c++) *window++ = tap + (c * patch->steps.channel);
    }
  }
}

/* The first step adds the bias and the residual, later ones add to y, and the last one clamps. */
static kp_conv_output output_of_step(const kp_conv_block *block, kp_range channels) {
  kp_conv_output output = block->output;
  if (channels.begin) {
    output.bias = NULL;
    output.addend = output.y;
  }
  if (channels.end < block->x.channels) {
    output.low = -INFINITY;
    output.high = INFINITY;
  }
  return output;
}

/* Windows of one pixel share no input, so a copy would not be read any faster. */
static kp_view patch_of(const kp_conv_block *block, kp_range channels) {
  kp_view x = kp_view_channels(block->x, channels);
  if (!kp_reads_one_input(&x.rows) || !kp_reads_one_input(&x.columns) || x.steps.channel != 1) {
    return kp_stage(&x, block->conv->reads_channels_first, block->scratch.patch);
  }
  x.x = kp_first_input(&x);
  return x;
}

void kp_run_direct(const kp_conv_block *block) {
  const kp_conv_scratch *scratch = &block->scratch;
  const size_t taps = kp_conv_taps(block->conv), step_channels = block->tiling->step_channels;
  const size_t strip = block->kernels->direct_strip;
  kp_direct_step step = {.offsets = scratch->offsets, .window = scratch->window};
  for (size_t channel = 0; channel < block->x.channels; channel += step_channels) {
    const kp_range channels = kp_step_from(channel, step_channels, block->x.channels);
    const kp_view patch = patch_of(block, channels);
    if (channel == 0 || patch.channels < step_channels) {
      step.pixels = list_pixels(&patch, block->y_steps, scratch->offsets);
      list_window(&patch, scratch->window);
    }
    step.x = patch.x;
    step.in_fours = patch.steps.channel == 1 && patch.channels % 4 == 0;
    for (size_t filter = block->filters.begin; filter < block->filters.end; filter += strip) {
      const kp_range filters = kp_step_from(filter, strip, block->filters.end);
      step.filters = filters.end - filter;
      step.strip = kp_block_strip(block, filters, channels);
      step.next_strip = kp_next_strip(block, filters, channels);
      const bool taps_touch = step.strip.tap_step == patch.channels * KP_FILTER_PANEL;
      step.runs = taps_touch ? 1 : taps;
      step.depth = patch.channels * (taps_touch ? taps : 1);
      step.output = kp_output_at(output_of_step(block, channels), 0, filter - block->filters.begin);
      block->kernels->direct(&step);
    }
  }
}
