#include "driver/conv/stored.h"

/* The matrix of the block's group. */
static const char *find_matrix(const kp_conv_block *block, kp_segments *shape) {
  kp_find_segments(&block->conv->filter.format, shape);
  return (const char *)block->conv->filter.data +
         (kp_div(block->first_channel, block->channels) * shape->stride);
}

static const float *read_scales(const kp_conv_block *block, kp_range scales, float *to) {
  kp_segments shape;
  const char *matrix = find_matrix(block, &shape);
  kp_staged_kernels_of(block->tiling)
      ->read_scales(matrix + shape.mantissas, matrix + shape.exponents, scales, to);
  return to;
}

kp_staged_work kp_start_staged(kp_conv_block *block) {
  kp_segments shape;
  find_matrix(block, &shape);
  const kp_staged_scratch *own = &block->scratch.staged;
  const kp_range factors = {shape.columns, shape.columns + shape.depth};
  block->arithmetic = block->tiling->method->arithmetic;
  return (kp_staged_work){.x = {.depth = block->channels},
                          .factors = read_scales(block, factors, own->factors),
                          .w = {.depth = shape.depth},
                          .scratch = own->for_kernels};
}

static kp_axis axis_of(kp_picked picked, size_t input) {
  return (kp_axis){input, picked.count, 1, picked.step, 1, (ptrdiff_t)picked.first};
}

kp_picked_pixels kp_pick_pixels(const kp_conv_block *block, size_t image, kp_picked rows,
                                kp_picked columns) {
  const kp_conv *conv = block->conv;
  const size_t depth = block->channels, width = conv->columns.input;
  image += block->images.begin;
  if (conv->reads_channels_first) {
    kp_conv_block picked = *block;
    picked.images = (kp_range){image, image + 1};
    picked.rows = axis_of(rows, conv->rows.input);
    picked.columns = axis_of(columns, width);
    const kp_view copy = kp_gather_inputs(&picked, block->scratch.patch);
    return (kp_picked_pixels){{{{copy.x, depth}}, depth}, columns.count, 1};
  }
  kp_picked_pixels picked = {{.depth = depth}, rows.step * width, columns.step};
  const size_t first = (((image * conv->rows.input) + rows.first) * width) + columns.first;
  for (size_t i = 0; i < KP_MOST_PARTS && conv->x[i].channels; i++) {
    const kp_conv_part part = conv->x[i];
    picked.x.parts[i] =
        (kp_conv_part){part.data + (first * part.channels) + block->first_channel, part.channels};
  }
  return picked;
}

static kp_range inputs_spanned(const kp_axis *axis) {
  return kp_steps_inside(axis->first, 1, ((axis->output - 1) * axis->stride) + kp_extent(axis),
                         axis->input);
}

static void expect_inputs(kp_soon *soon, const kp_conv_block *block) {
  const kp_range rows = inputs_spanned(&block->rows), columns = inputs_spanned(&block->columns);
  if (block->rows.stride > block->rows.size || !kp_length(rows) || !kp_length(columns) ||
      block->conv->reads_channels_first || block->conv->groups > 1)
    return;
  const size_t top = (size_t)block->rows.first + rows.begin,
               left = (size_t)block->columns.first + columns.begin;
  for (size_t channel = 0; channel < block->channels;) {
    const kp_view x = kp_block_inputs(block, (kp_range){channel, block->channels});
    kp_expect(soon, x.x + (top * x.steps.row) + (left * x.steps.column), x.images * kp_length(rows),
              x.steps.row, kp_length(columns) * x.steps.column);
    channel += x.channels;
  }
}

kp_soon *kp_expect_blocks(const kp_conv_block *block, const kp_conv_block *written, size_t rows,
                          kp_soon *soon) {
  soon->count = soon->bytes = 0;
  if (written && !block->conv->writes_channels_first &&
      written->y_steps.column == kp_length(written->filters)) {
    const size_t lines = kp_length(written->images) * written->rows.output;
    const size_t length = written->columns.output * written->y_steps.column;
    kp_expect(soon, written->output.addend, lines, written->y_steps.row, length);
    kp_expect(soon, written->output.y, lines, written->y_steps.row, length);
  }
  if (block->next) expect_inputs(soon, block->next);
  return kp_spread_over(soon, (double)(rows * block->channels * kp_length(block->filters)));
}

kp_panels kp_first_term(const kp_conv_block *block, kp_range filters) {
  kp_segments shape;
  const char *matrix = find_matrix(block, &shape);
  const size_t terms = kp_form_terms(block->conv, block->tiling->form);
  const size_t first = filters.begin % block->tiling->filters.total * terms;
  const kp_range columns = {first,
                            first + (terms * kp_round_up(kp_length(filters), KP_INTEGER_PANEL))};
  return (kp_panels){.data = matrix + (first * shape.column_bytes),
                     .column_bytes = shape.column_bytes,
                     .depth = shape.depth,
                     .columns = kp_length(filters),
                     .scales = read_scales(block, columns, block->scratch.staged.filter_scales),
                     .sums = matrix + shape.sums + (first * sizeof(int32_t)),
                     .streams = !block->has_weights_at_hand};
}
