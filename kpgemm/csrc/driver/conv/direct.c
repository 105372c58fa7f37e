/* The direct form: stages a few channels of the block's patch, and slides the filters over it. */
#include "driver/conv/block.h"

size_t kp_list_pixels(const kp_view *patch, kp_steps y, kp_pixel_offsets *offsets) {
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

/* Windows of one pixel share no input, so a copy would not be read any faster. */
static kp_view patch_of(const kp_conv_block *block, kp_range channels) {
  kp_view x = kp_block_inputs(block, channels);
  if (!kp_reads_one_input(&x.rows) || !kp_reads_one_input(&x.columns) || x.steps.channel != 1) {
    return kp_stage(&x, block->conv->reads_channels_first, block->scratch.patch);
  }
  x.x = kp_first_input(&x);
  return x;
}

/* Points `work` at a step's inputs. `listed` is the patch that the lists of offsets are for. */
static void take_inputs(const kp_conv_step *step, kp_view *listed, kp_direct_step *work) {
  const kp_conv_block *block = step->block;
  const kp_view patch = patch_of(block, step->channels);
  if (patch.steps.image != listed->steps.image) {
    work->pixels = kp_list_pixels(&patch, block->y_steps, block->scratch.offsets);
  }
  if (patch.channels != listed->channels) list_window(&patch, block->scratch.window);
  *listed = patch;
  work->x = patch.x;
  work->in_eights = patch.steps.channel == 1 && patch.channels % 8 == 0;
}

void kp_sum_directly(const kp_conv_block *block) {
  const size_t taps = kp_conv_taps(block->conv);
  kp_view listed = {0};
  kp_direct_step work = {.offsets = block->scratch.offsets, .window = block->scratch.window};
  for (kp_conv_step step = kp_first_step(block, 0); step.block == block;
       step = kp_next_step(step)) {
    if (step.filters.begin == block->filters.begin) take_inputs(&step, &listed, &work);
    work.filters = kp_length(step.filters);
    work.strip = kp_step_weights(&step);
    work.soon = kp_list_prefetches(&step);
    const bool taps_touch = work.strip.tap_step == kp_length(step.channels) * KP_FILTER_PANEL;
    work.runs = taps_touch ? 1 : taps;
    work.depth = kp_length(step.channels) * (taps_touch ? taps : 1);
    work.output = kp_output_of_pass(kp_step_output(&step), step.channels.begin == 0,
                                    step.channels.end == block->channels);
    block->kernels->direct(&work);
  }
}

kp_status kp_run_direct(kp_conv_block *block) {
  kp_sum_directly(block);
  kp_activate_block(block);
  return KP_OK;
}
