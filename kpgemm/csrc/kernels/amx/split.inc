/* f32-fast: each float32 is split into a high and a low bfloat16, which together hold 16 of its
 * bits. The weights are finite and of a fair size, or this method is not chosen. */

/* The nearest bfloat16, as a float32. */
KP_INLINE vec high_part(vec values) { return (vec)(((vec_bits)values + 0x8000) & 0xffff0000); }

/* A row's scale is 1, or 0 where splitting would turn its infinities into NaN, or AMX would flush
 * its products to zero. */
static void stage_split(const kp_staged_work *work) {
  for (size_t row = 0; row < work->x.count; row++) {
    const float *x = work->x.x + (row * work->x.x_stride);
    char *to = work->x.at[row];
    vec sizes = vec_all(0);
    for (size_t k = 0; k < work->x.depth;
         k += LINE_VALUES, to += parts_of(SPLIT) * REGISTER_BYTES) {
      const size_t left = work->x.depth - k;
      const vec a = vec_load_some(x + k, left),
                b = left > KP_LANES ? vec_load_some(x + k + KP_LANES, left - KP_LANES) : vec_all(0);
      sizes += vec_abs(a) + vec_abs(b);
      vec_store((float *)(to + X_HIGH), (vec)_mm512_cvtne2ps_pbh(high_part(b), high_part(a)));
      vec_store((float *)(to + X_LOW),
                (vec)_mm512_cvtne2ps_pbh(b - high_part(b), a - high_part(a)));
    }
    const float size = vec_sum(sizes);
    work->x.scales[row] = size == 0 || (size > 0x1p-40F && size < 0x1p40F) ? 1 : 0;
  }
}

/* The weights of up to 16 columns from `first` on, at one of the segment's values of k. */
KP_INLINE vec weight_row(const kp_staged_work *work, size_t first, size_t k) {
  const size_t end = kp_min(first + SIDE, work->w.columns);
  const size_t row = work->w.first + k, column_step = work->w.column_bytes / sizeof(float);
  const float *w = (const float *)work->w.data;
  if (end - first == SIDE) return vec_load(w + (first * column_step) + (row * SIDE));
  vec_bits all = {0};
  for (size_t column = first, width = 0; column < end; column += width) {
    width = kp_panel_width(KP_KN16, end - column);
    const size_t lane = column - first;
    const float *from = w + (column * column_step) + (row * width) - lane;
    all |= (vec_bits)_mm512_maskz_loadu_ps((__mmask16)(((1U << width) - 1) << lane), from);
  }
  return (vec)all;
}

KP_INLINE vec paired(vec even, vec odd) { return (vec)(((vec_bits)even >> 16) | (vec_bits)odd); }

/* 16 columns from `first` on, padded with zeros to `steps` steps. */
static void split_panel(const kp_staged_work *work, size_t first, size_t steps, char *to) {
  for (size_t k = 0; k < steps * LINE_VALUES; k += 2) {
    const vec even = k < work->x.depth ? weight_row(work, first, k) : vec_all(0);
    const vec odd = k + 1 < work->x.depth ? weight_row(work, first, k + 1) : vec_all(0);
    char *line = to + (k / LINE_VALUES * parts_of(SPLIT) * REGISTER_BYTES) +
                 (k % LINE_VALUES / 2 * KP_CACHE_LINE);
    vec_store((float *)(line + W_HIGH), paired(high_part(even), high_part(odd)));
    vec_store((float *)(line + W_LOW),
              paired(high_part(even - high_part(even)), high_part(odd - high_part(odd))));
  }
}

/* Computes again, in float32, the sums of the rows that could not be split. */
static void mend_rows(const kp_staged_work *work, kp_range rows, size_t column, size_t panels,
                      tile_sums *sums) {
  for (size_t row = rows.begin; row < rows.end; row++) {
    for (size_t j = 0; work->x.scales[row] == 0 && j < panels; j++) {
      const float *x = work->x.x + (row * work->x.x_stride);
      vec sum = vec_all(0);
      for (size_t k = 0; k < work->x.depth; k++) {
        sum = vec_fma(vec_all(x[k]), weight_row(work, column + (j * SIDE), k), sum);
      }
      sums->floats[row - rows.begin][j] = sum;
    }
  }
}

static void accumulate_split(const kp_staged_work *work) {
  const size_t steps = kp_ceil_div(work->x.depth, LINE_VALUES);
  const size_t split_bytes = steps * parts_of(SPLIT) * REGISTER_BYTES;
  char *const parts = work->scratch;
  configure_registers();
  for (size_t column = 0; column < work->w.columns; column += TILE) {
    const strip w = strip_at(&work->w, column, sizeof(float), parts, split_bytes, steps);
    const size_t panels = w.has_two_panels ? 2 : 1;
    for (size_t j = 0; j < panels; j++)
      split_panel(work, column + (j * SIDE), steps, parts + (j * split_bytes));
    for (size_t row = 0; row < work->x.count; row += TILE) {
      tile_sums sums;
      multiply_tile(SPLIT, &work->x, row, w, &sums);
      mend_rows(work, (kp_range){row, kp_min(row + TILE, work->x.count)}, column, panels, &sums);
      write_float_sums(&sums, work, row, column);
    }
  }
  _tile_release();
}

static void activate_exactly(kp_nonlinearity activation, float *values, size_t count) {
  kp_basic()->activate(activation, values, count);
}

const kp_staged_kernels kp_split_amx = {.tile_rows = TILE,
                                        .strip = TILE,
                                        .x_bytes = sizeof(float),
                                        .scratch_bytes = TILE * sizeof(float),
                                        .interleaved = SIDE,
                                        .stage = stage_split,
                                        .accumulate = accumulate_split,
                                        .activate = activate_exactly};
