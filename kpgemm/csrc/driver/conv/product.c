/* A block as a matrix product with a row for each window, which has every precision. */
#include "driver/product.h"

#include "driver/conv/block.h"

/* The block's windows as a view of 1 x 1 windows: in place, or copied to scratch. */
static kp_view windows_as_pixels(const kp_conv_block *block) {
  kp_view x = kp_block_inputs(block, (kp_range){0, block->channels});
  if (kp_multiplies_in_place(block->conv)) {
    x.x = kp_first_input(&x);
    return x;
  }
  x = kp_gather_inputs(block, block->scratch.patch);
  if (kp_conv_taps(block->conv) == 1) return x;
  const size_t joined = x.columns.dilation == 1 ? x.columns.size : 1;
  kp_unfolding line = {.windows = x.columns.output,
                       .rows = x.rows.size,
                       .columns = kp_div(x.columns.size, joined),
                       .length = joined * x.channels,
                       .window_step = x.columns.stride * x.steps.column,
                       .row_step = x.rows.dilation * x.steps.row,
                       .column_step = x.columns.dilation * x.steps.column,
                       .to = block->scratch.inputs};
  const kp_steps unfolded =
      kp_dense_steps(x.rows.output, x.columns.output, block->conv->filter.format.k, false);
  for (size_t image = 0; image < x.images; image++) {
    for (size_t row = 0; row < x.rows.output; row++, line.to += unfolded.row) {
      line.x = x.x + (image * x.steps.image) + (row * x.rows.stride * x.steps.row);
      block->kernels->unfold(&line);
    }
  }
  return (kp_view){.x = block->scratch.inputs, .steps = unfolded};
}

kp_status kp_run_product(kp_conv_block *block) {
  const kp_view x = windows_as_pixels(block);
  const size_t columns = block->columns.output, rows = block->rows.output;
  const bool rows_touch = columns * x.steps.column == x.steps.row &&
                          (rows * x.steps.row == x.steps.image || kp_length(block->images) == 1);
  const size_t pixels = rows_touch ? kp_joined_pixels(block) : columns;
  for (size_t line = 0; line < kp_length(block->images) * rows; line += pixels / columns) {
    const size_t image = line / rows, row = line % rows;
    const kp_problem problem = {.format = block->conv->filter.format,
                                .w = block->conv->filter.data,
                                .m = pixels,
                                .x = x.x + (image * x.steps.image) + (row * x.steps.row),
                                .x_row = x.steps.column,
                                .x_depth = 1,
                                .output = kp_line_output(block, image, row),
                                .y_column = 1};
    const kp_method *method = kp_choose_method(&problem);
    const kp_status status = method->run(method, &problem, block->executor);
    if (status != KP_OK) return status;
    block->arithmetic = method->arithmetic;
  }
  return KP_OK;
}
