/* int8: the panels are read in place. A short last block is read whole, and what follows it in
 * the weight meets zeros. */
#include "kernels/integer/quantize.inc"

#include "kernels/integer/activate.inc"
#include "kernels/integer/output.inc"

static void stage_int8(const kp_staged_block *block) { quantize(block, BYTES, SIDE); }

KP_INLINE void write_int8_rows(int rows, vec_bits (*from)[2], const kp_staged_block *block,
                               const kp_staged_output *output, size_t row, size_t column) {
  integer_sums sums;
  KP_UNROLL for (int i = 0; i < rows; i++) {
    sums[i][0] = from[i][0];
    sums[i][1] = from[i][1];
  }
  write_integer_sums(rows, 2, sums, block, 1, output, row, column);
}

static void multiply_int8(const kp_staged_block *block, const kp_staged_output *output) {
  const size_t depth = block->segments.depth;
  configure_registers();
  for (size_t column = output->columns.begin; column < output->columns.end; column += TILE) {
    const char *panels = segment_at(block) + (column * depth);
    const strip w = {panels,
                     SIDE * depth,
                     kp_ceil_div(depth, KP_CACHE_LINE),
                     output->columns.end - column > SIDE,
                     block->streams ? (uintptr_t)panels + (TILE * depth) : 0,
                     SIDE * depth};
    for (size_t row = 0; row < block->rows; row += TILE) {
      tile_sums sums;
      multiply_tile(INT8, block, row, w, &sums);
      const size_t rows = kp_min(TILE, block->rows - row);
      size_t i = 0;
      for (; i + 4 <= rows; i += 4)
        write_int8_rows(4, sums.integers + i, block, output, row + i, column);
      for (; i < rows; i++) write_int8_rows(1, sums.integers + i, block, output, row + i, column);
    }
  }
  _tile_release();
}

const kp_staged_kernels kp_int8_amx = {.tile_rows = TILE,
                                       .strip = TILE,
                                       .x_bytes = 1,
                                       .scratch_bytes = QUANTIZING_BYTES,
                                       .stage = stage_int8,
                                       .multiply = multiply_int8,
                                       .activate = activate_quickly};
