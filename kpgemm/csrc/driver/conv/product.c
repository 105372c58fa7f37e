/* A block of a 1 x 1 convolution as a matrix product, which has every precision. */
#include "driver/product.h"

#include "driver/conv/block.h"

/* The block's pixels as rows of all the channels: in place, or gathered in the patch. */
static kp_view dense_pixels(const kp_conv_block *block) {
  const size_t width = block->channels;
  kp_view x = kp_block_inputs(block, (kp_range){0, width});
  if (x.channels == width && x.steps.channel == 1 && x.rows.stride == 1 && x.columns.stride == 1) {
    return x;
  }
  for (size_t channel = 0; channel < width; channel += x.channels) {
    x = kp_block_inputs(block, (kp_range){channel, width});
    x = kp_stage_among(&x, width, block->scratch.patch + channel);
  }
  x.x = block->scratch.patch;
  return x;
}

kp_status kp_run_product(const kp_conv_block *block, kp_activation activation,
                         const kp_executor *executor, const char **arithmetic) {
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
      const kp_conv_output output =
          kp_output_at(block->output, (image * y.image) + (row * y.row), 0);
      const kp_product product = {
          .m = pixels,
          .x = kp_first_input(&x) + (image * x.steps.image) + (row * x.steps.row),
          .y = output.y,
          .bias = output.bias,
          .residual = output.addend,
          .activation = activation,
          .executor = executor};
      const kp_method *ran = NULL;
      const kp_status status = kp_multiply(&block->conv->filter, &product, &ran);
      if (status != KP_OK) return status;
      *arithmetic = ran->arithmetic;
    }
  }
  return KP_OK;
}
