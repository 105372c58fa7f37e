/* f32-fast: each float32 is split into a high and a low bfloat16, which together hold 16 of its
 * bits. The weights are finite and of a fair size, or this method is not chosen. */

/* The nearest bfloat16, as a float32. */
KP_INLINE vec high_part(vec values) { return (vec)(((vec_bits)values + 0x8000) & 0xffff0000); }

/* A row's scale is 1, or 0 where splitting would turn its infinities into NaN, or AMX would flush
 * its products to zero. */
static void stage_split(const kp_staged_block *block) {
  for (size_t row = 0; row < block->rows; row++) {
    const float *x = block->x + (row * block->x_stride);
    char *to = staged_row(block, row);
    vec sizes = vec_all(0);
    for (size_t k = 0; k < block->depth; k += LINE_VALUES, to += parts_of(SPLIT) * REGISTER_BYTES) {
      const size_t left = block->depth - k;
      const vec a = vec_load_some(x + k, left),
                b = left > KP_LANES ? vec_load_some(x + k + KP_LANES, left - KP_LANES) : vec_all(0);
      sizes += vec_abs(a) + vec_abs(b);
      vec_store((float *)(to + X_HIGH), (vec)_mm512_cvtne2ps_pbh(high_part(b), high_part(a)));
      vec_store((float *)(to + X_LOW),
                (vec)_mm512_cvtne2ps_pbh(b - high_part(b), a - high_part(a)));
    }
    const float size = vec_sum(sizes);
    block->row_scales[row] = size == 0 || (size > 0x1p-40F && size < 0x1p40F) ? 1 : 0;
  }
}

/* The weights of up to 16 columns from `first` on, at one of the segment's values of k. */
KP_INLINE vec weight_row(const kp_staged_block *block, size_t first, size_t k) {
  const size_t end = kp_min(first + SIDE, block->format->n);
  const size_t row = (block->segment * block->segments.depth) + k;
  const float *w = (const float *)block->w;
  if (end - first == SIDE) return vec_load(w + (first * block->format->k) + (row * SIDE));
  vec_bits all = {0};
  for (size_t column = first, width = 0; column < end; column += width) {
    width = kp_panel_width(KP_KN16, end - column);
    const size_t lane = column - first;
    const float *from = w + (column * block->format->k) + (row * width) - lane;
    all |= (vec_bits)_mm512_maskz_loadu_ps((__mmask16)(((1U << width) - 1) << lane), from);
  }
  return (vec)all;
}

KP_INLINE vec paired(vec even, vec odd) { return (vec)(((vec_bits)even >> 16) | (vec_bits)odd); }

/* 16 columns from `first` on, padded with zeros to `steps` steps. */
static void split_panel(const kp_staged_block *block, size_t first, size_t steps, char *to) {
  for (size_t k = 0; k < steps * LINE_VALUES; k += 2) {
    const vec even = k < block->depth ? weight_row(block, first, k) : vec_all(0);
    const vec odd = k + 1 < block->depth ? weight_row(block, first, k + 1) : vec_all(0);
    char *line = to + (k / LINE_VALUES * parts_of(SPLIT) * REGISTER_BYTES) +
                 (k % LINE_VALUES / 2 * KP_CACHE_LINE);
    vec_store((float *)(line + W_HIGH), paired(high_part(even), high_part(odd)));
    vec_store((float *)(line + W_LOW),
              paired(high_part(even - high_part(even)), high_part(odd - high_part(odd))));
  }
}

/* Computes again, in float32, the sums of the rows that could not be split. */
static void mend_rows(const kp_staged_block *block, kp_range rows, size_t column, size_t panels,
                      tile_sums *sums) {
  for (size_t row = rows.begin; row < rows.end; row++) {
    for (size_t j = 0; block->row_scales[row] == 0 && j < panels; j++) {
      const float *x = block->x + (row * block->x_stride);
      vec sum = vec_all(0);
      for (size_t k = 0; k < block->depth; k++) {
        sum = vec_fma(vec_all(x[k]), weight_row(block, column + (j * SIDE), k), sum);
      }
      sums->floats[row - rows.begin][j] = sum;
    }
  }
}

static void multiply_split(const kp_staged_block *block, const kp_staged_output *output) {
  const size_t steps = kp_ceil_div(block->depth, LINE_VALUES);
  const size_t split_bytes = steps * parts_of(SPLIT) * REGISTER_BYTES;
  const size_t panel_bytes = block->format->k * SIDE * sizeof(float);
  const char *corner = block->w + (block->segment * block->segments.depth * SIDE * sizeof(float));
  configure_registers();
  for (size_t column = output->columns.begin; column < output->columns.end; column += TILE) {
    const size_t panels = output->columns.end - column > SIDE ? 2 : 1;
    const uintptr_t next = (uintptr_t)corner + ((column + TILE) / SIDE * panel_bytes);
    const strip w = {block->scratch, split_bytes, steps, panels == 2, block->streams ? next : 0,
                     panel_bytes};
    for (size_t j = 0; j < panels; j++) {
      split_panel(block, column + (j * SIDE), steps, (char *)block->scratch + (j * split_bytes));
    }
    for (size_t row = 0; row < block->rows; row += TILE) {
      const kp_range rows = {row, kp_min(row + TILE, block->rows)};
      tile_sums sums;
      multiply_tile(SPLIT, block, row, w, &sums);
      mend_rows(block, rows, column, panels, &sums);
      write_float_sums(&sums, *output, rows, column);
    }
  }
  _tile_release();
}

static void activate_exactly(kp_activation activation, float *values, size_t count) {
  kp_basic()->activate(activation, values, count);
}

const kp_staged_kernels kp_split_amx = {.tile_rows = TILE,
                                        .strip = TILE,
                                        .x_bytes = sizeof(float),
                                        .scratch_bytes = TILE * sizeof(float),
                                        .stage = stage_split,
                                        .multiply = multiply_split,
                                        .activate = activate_exactly};
