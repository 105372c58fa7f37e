#include "driver/conv/block.h"

#include "kernels/basic/basic.h"

kp_view kp_block_inputs(const kp_conv_block *block, kp_range channels) {
  const kp_conv *conv = block->conv;
  const kp_conv_part *part = conv->x;
  size_t first = block->first_channel + channels.begin;
  for (; first >= part->channels; part++) first -= part->channels;
  const kp_steps steps = kp_dense_steps(conv->rows.input, conv->columns.input, part->channels,
                                        conv->reads_channels_first);
  return (kp_view){part->data + (block->images.begin * steps.image) + (first * steps.channel),
                   steps,
                   kp_length(block->images),
                   kp_min(kp_length(channels), part->channels - first),
                   block->rows,
                   block->columns};
}

kp_view kp_gather_inputs(const kp_conv_block *block, float *patch) {
  kp_view x = {0};
  for (size_t channel = 0; channel < block->channels; channel += x.channels) {
    x = kp_block_inputs(block, (kp_range){channel, block->channels});
    x = kp_stage_among(&x, block->channels, patch + channel);
  }
  x.x = patch;
  x.channels = block->channels;
  return x;
}

kp_conv_step kp_first_step(const kp_conv_block *block, size_t channel) {
  const kp_range most = kp_step_from(channel, block->tiling->kernel_channels, block->channels);
  return (kp_conv_step){
      block,
      kp_step_from(block->filters.begin, kp_step_strip(block), block->filters.end),
      {channel, channel + kp_block_inputs(block, most).channels}};
}

kp_conv_step kp_next_step(kp_conv_step step) {
  const kp_conv_block *block = step.block;
  if (step.filters.end < block->filters.end) {
    step.filters = kp_step_from(step.filters.end, kp_step_strip(block), block->filters.end);
    return step;
  }
  if (step.channels.end < block->channels) return kp_first_step(block, step.channels.end);
  return block->next ? kp_first_step(block->next, 0) : (kp_conv_step){0};
}

void kp_activate_block(const kp_conv_block *block) {
  if (kp_tiles_activate(block->output.activation)) return;
  const kp_staged_kernels *staged = kp_staged_kernels_of(block->tiling);
  for (size_t image = 0; image < kp_length(block->images); image++) {
    for (size_t row = 0; row < block->rows.output; row++) {
      const kp_output line = kp_line_output(block, image, row);
      kp_activate_rows(staged ? staged->activate : kp_basic()->activate, &line,
                       block->columns.output, kp_length(block->filters));
    }
  }
}
