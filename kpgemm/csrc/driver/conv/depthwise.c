/* The depthwise form, row by row. It reads x in place where each filter lies over its channel. */
#include "driver/conv/block.h"

static kp_view channels_for_filters(const kp_conv_block *block) {
  const kp_conv *conv = block->conv;
  const size_t repeats = kp_div(conv->filters, conv->channels);
  const kp_view x = kp_block_inputs(block, (kp_range){kp_div(block->filters.begin, repeats),
                                                      kp_ceil_div(block->filters.end, repeats)});
  if (repeats == 1 && !conv->reads_channels_first) return x;
  return kp_stage_repeated(&x, block->filters, repeats, block->scratch.patch);
}

kp_status kp_run_depthwise(kp_conv_block *block) {
  const kp_view x = channels_for_filters(block);
  const kp_filter_strip strip = kp_step_weights(&(kp_conv_step){block, block->filters, {0, 1}});
  kp_depthwise_row line = {.pixels = x.columns.output,
                           .channels = x.channels,
                           .size = x.columns.size,
                           .stride = x.columns.stride,
                           .dilation = x.columns.dilation,
                           .first_column = x.columns.first,
                           .columns = x.columns.input,
                           .row_step = x.rows.dilation * x.steps.row,
                           .column_step = x.steps.column,
                           .strip = strip};
  for (size_t image = 0; image < x.images; image++) {
    for (size_t row = 0; row < x.rows.output; row++) {
      const kp_range taps = kp_taps_inside(&x.rows, row);
      line.rows = kp_length(taps);
      if (line.rows) {
        const size_t top = (size_t)kp_window_start(&x.rows, row) + (taps.begin * x.rows.dilation);
        line.x = x.x + (image * x.steps.image) + (top * x.steps.row);
        line.strip.data = strip.data + (taps.begin * line.size * strip.tap_step);
      }
      line.output = kp_line_output(block, image, row);
      block->kernels->depthwise(&line);
    }
  }
  kp_activate_block(block);
  return KP_OK;
}
