/* bf16: the stored panels hold one value of k in each row, and AMX wants two, so a strip's rows are
 * paired in scratch. */
#include "formats/panels.h"

enum { LINE_VALUES = KP_CACHE_LINE / sizeof(uint16_t) };

static char *staged_row(const kp_staged_block *block, size_t row) {
  return block->staged + (row / SIDE * SIDE * block->staged_stride) + (row % SIDE * KP_CACHE_LINE);
}

static void stage_bf16(const kp_staged_block *block) {
  for (size_t row = 0; row < block->rows; row++) {
    const float *x = block->x + (row * block->x_stride);
    char *to = staged_row(block, row);
    for (size_t k = 0; k < block->depth; k += LINE_VALUES, to += REGISTER_BYTES) {
      const size_t left = block->depth - k;
      const vec high =
          left > KP_LANES ? vec_load_some(x + k + KP_LANES, left - KP_LANES) : vec_all(0);
      vec_store((float *)to, (vec)_mm512_cvtne2ps_pbh(high, vec_load_some(x + k, left)));
    }
  }
}

static const uint16_t *panel_at(const kp_staged_block *block, size_t column, size_t width) {
  return (const uint16_t *)block->w + (column * block->format->k) +
         (block->segment * block->segments.depth * width);
}

/* 16 columns from `first` on, padded with zeros to `steps` registers. */
static void pair_panel(const kp_staged_block *block, size_t first, size_t steps, uint16_t *to) {
  const size_t end = kp_min(first + SIDE, block->format->n);
  const size_t whole = end - first == SIDE ? block->depth & ~(size_t)1 : 0;
  const uint16_t *from = panel_at(block, first, whole ? SIDE : 0);
  for (size_t k = 0; k < whole; k += 2) {
    vec_store((float *)(to + (k * SIDE)), vec_load_bf16_pairs(from + (k * SIDE)));
  }
  memset(to + (whole * SIDE), 0, ((steps * LINE_VALUES) - whole) * SIDE * sizeof *to);
  for (size_t column = first, width = 0; column < end; column += width) {
    width = kp_panel_width(KP_KN16, end - column);
    from = panel_at(block, column, width);
    for (size_t k = whole; k < block->depth; k++) {
      for (size_t lane = 0; lane < width; lane++) {
        to[((k - (k % 2)) * SIDE) + (2 * (column - first + lane)) + (k % 2)] =
            from[(k * width) + lane];
      }
    }
  }
}

static void write_float_sums(const tile_sums *sums, kp_staged_output to, kp_range rows,
                             size_t column) {
  for (size_t j = 0; j < 2 && column < to.columns.end; j++, column += SIDE) {
    const size_t count = to.columns.end - column;
    const vec bias = to.bias ? vec_load_some(to.bias + column, count) : vec_all(0);
    for (size_t row = rows.begin; row < rows.end; row++) {
      vec y[1][MOST_VECTORS];
      y[0][0] = sums->floats[row - rows.begin][j] + bias;
      write_floats(1, 1, y, to, row, column, count);
    }
  }
}

static void multiply_bf16(const kp_staged_block *block, const kp_staged_output *output) {
  const size_t steps = kp_ceil_div(block->depth, LINE_VALUES), pair_bytes = steps * REGISTER_BYTES;
  const size_t panel_bytes = block->format->k * SIDE * sizeof(uint16_t);
  configure_registers();
  for (size_t column = output->columns.begin; column < output->columns.end; column += TILE) {
    const bool prefetches = block->streams && column + TILE + SIDE <= block->format->n;
    const strip w = {block->scratch,
                     pair_bytes,
                     steps,
                     output->columns.end - column > SIDE,
                     prefetches ? (uintptr_t)panel_at(block, column + TILE, SIDE) : 0,
                     panel_bytes};
    pair_panel(block, column, steps, block->scratch);
    if (w.has_two_panels)
      pair_panel(block, column + SIDE, steps, (uint16_t *)((char *)block->scratch + pair_bytes));
    for (size_t row = 0; row < block->rows; row += TILE) {
      tile_sums sums;
      multiply_tile(BF16, block, row, w, &sums);
      write_float_sums(&sums, *output, (kp_range){row, kp_min(row + TILE, block->rows)}, column);
    }
  }
  _tile_release();
}

const kp_staged_kernels kp_bf16_amx = {.tile_rows = TILE,
                                       .strip = TILE,
                                       .x_bytes = sizeof(uint16_t),
                                       .scratch_bytes = TILE * sizeof(uint16_t),
                                       .stage = stage_bf16,
                                       .multiply = multiply_bf16,
                                       .activate = activate_quickly};
