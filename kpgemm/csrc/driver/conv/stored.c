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
