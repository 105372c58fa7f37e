/* A block of a 1 x 1 convolution as a matrix product, which has every precision. */
#include "driver/product.h"

#include "driver/conv/block.h"

/* The block's pixels as rows of all the channels: in place, or gathered in the patch. */
static kp_view dense_pixels(const kp_conv_block *block) {
  const size_t width = block->channels;
  kp_view x = kp_block_inputs(block, (kp_range){0, width});
  const bool rows_touch = x.columns.output == x.columns.input || x.rows.output == 1;
  if (x.channels == width && x.steps.channel == 1 && x.rows.stride == 1 && x.columns.stride == 1 &&
      rows_touch) {
    return x;
  }
  for (size_t channel = 0; channel < width; channel += x.channels) {
    x = kp_block_inputs(block, (kp_range){channel, width});
    x = kp_stage_among(&x, width, block->scratch.patch + channel);
  }
  x.x = block->scratch.patch;
  return x;
}

kp_status kp_run_product(kp_conv_block *block) {
  const kp_view x = dense_pixels(block);
  /* Rows that touch are one matrix, and then so are images. */
  const kp_steps y = block->y_steps;
  size_t pixels = x.columns.output, rows = x.rows.output, images = x.images;
  if (pixels * x.steps.column == x.steps.row && pixels * y.column == y.row) {
    pixels *= rows * images;
    rows = images = 1;
  }
  for (size_t image = 0; image < images; image++) {
    for (size_t row = 0; row < rows; row++) {
      const kp_problem problem = {
          .format = block->conv->filter.format,
          .w = block->conv->filter.data,
          .m = pixels,
          .x = kp_first_input(&x) + (image * x.steps.image) + (row * x.steps.row),
          .x_row = block->channels,
          .x_depth = 1,
          .output = kp_line_output(block, image, row),
          .y_column = 1};
      const kp_method *method = kp_choose_method(&problem);
      const kp_status status = method->run(method, &problem, block->executor);
      if (status != KP_OK) return status;
      block->arithmetic = method->arithmetic;
    }
  }
  return KP_OK;
}
