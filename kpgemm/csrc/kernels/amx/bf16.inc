/* bf16: the stored panels hold one value of k in each row, and AMX wants two, so a strip's rows are
 * paired in scratch. */
#include "formats/panels.h"

enum { LINE_VALUES = KP_CACHE_LINE / sizeof(uint16_t) };

static void stage_bf16(const kp_staged_work *work) {
  for (size_t row = 0; row < work->x.count; row++) {
    const float *x = work->x.x + (row * work->x.x_stride);
    char *to = work->x.at[row];
    for (size_t k = 0; k < work->x.depth; k += LINE_VALUES, to += REGISTER_BYTES) {
      const size_t left = work->x.depth - k;
      const vec high =
          left > KP_LANES ? vec_load_some(x + k + KP_LANES, left - KP_LANES) : vec_all(0);
      vec_store((float *)to, (vec)_mm512_cvtne2ps_pbh(high, vec_load_some(x + k, left)));
    }
  }
}

static const uint16_t *panel_at(const kp_panels *w, size_t column, size_t width) {
  return (const uint16_t *)(w->data + (column * w->column_bytes)) + (w->first * width);
}

/* 16 columns from `first` on, padded with zeros to `steps` registers. */
static void pair_panel(const kp_staged_work *work, size_t first, size_t steps, uint16_t *to) {
  const size_t end = kp_min(first + SIDE, work->w.columns);
  const size_t whole = end - first == SIDE ? work->x.depth & ~(size_t)1 : 0;
  const uint16_t *from = panel_at(&work->w, first, whole ? SIDE : 0);
  for (size_t k = 0; k < whole; k += 2) {
    vec_store((float *)(to + (k * SIDE)), vec_load_bf16_pairs(from + (k * SIDE)));
  }
  memset(to + (whole * SIDE), 0, ((steps * LINE_VALUES) - whole) * SIDE * sizeof *to);
  for (size_t column = first, width = 0; column < end; column += width) {
    width = kp_panel_width(KP_KN16, end - column);
    from = panel_at(&work->w, column, width);
    for (size_t k = whole; k < work->x.depth; k++) {
      for (size_t lane = 0; lane < width; lane++) {
        to[((k - (k % 2)) * SIDE) + (2 * (column - first + lane)) + (k % 2)] =
            from[(k * width) + lane];
      }
    }
  }
}

static void write_float_sums(tile_sums *sums, const kp_staged_work *work, size_t row,
                             size_t column) {
  const kp_output corner = kp_output_at(work->output, (row * work->output.stride) + column, column);
  const size_t rows = kp_min(TILE, work->x.count - row),
               columns = kp_min(TILE, work->w.columns - column);
  for (size_t j = 0; j < columns; j += SIDE) {
    for (size_t i = 0; i < rows; i++) {
      vec sum = sums->floats[i][j / SIDE];
      finish(kp_output_at(corner, (i * corner.stride) + j, j),
             (output_shape){1, 1, SIDE, columns - j, NULL}, &sum);
    }
  }
}

static void accumulate_bf16(const kp_staged_work *work) {
  const size_t steps = kp_ceil_div(work->x.depth, LINE_VALUES), pair_bytes = steps * REGISTER_BYTES;
  char *const pairs = work->scratch;
  configure_registers();
  for (size_t column = 0; column < work->w.columns; column += TILE) {
    const strip w = strip_at(&work->w, column, sizeof(uint16_t), pairs, pair_bytes, steps);
    pair_panel(work, column, steps, (uint16_t *)pairs);
    if (w.has_two_panels) pair_panel(work, column + SIDE, steps, (uint16_t *)(pairs + pair_bytes));
    for (size_t row = 0; row < work->x.count; row += TILE) {
      tile_sums sums;
      multiply_tile(BF16, &work->x, row, w, &sums);
      write_float_sums(&sums, work, row, column);
    }
  }
  _tile_release();
}

const kp_staged_kernels kp_bf16_amx = {.tile_rows = TILE,
                                       .strip = TILE,
                                       .x_bytes = sizeof(uint16_t),
                                       .scratch_bytes = TILE * sizeof(uint16_t),
                                       .interleaved = SIDE,
                                       .stage = stage_bf16,
                                       .accumulate = accumulate_bf16,
                                       .activate = activate_quickly};
