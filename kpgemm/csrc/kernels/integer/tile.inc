/* The integer tile: a few rows of x against a strip of panels, over the whole segment.
 *
 * It is included once for each precision, with these defined:
 *   KP_TILE     the name of the descriptor
 *   KP_X_FORM   how x is staged
 *   KP_ROWS     the tile's height, and KP_VECTORS its width; one or two rows take four vectors
 *   KP_ROUND    the function that multiplies four rows of each panel: see `position` */

#define OWN(name) KP_JOIN(KP_TILE, _##name)

KP_INLINE void OWN(tile)(int rows, int vectors, const kp_staged_work *work, size_t row,
                         size_t column, lookahead next) {
  const size_t element = scheme_of(KP_X_FORM)->bytes, x_bytes = bytes_of(KP_X_FORM);
  const size_t panel_stride = work->w.column_bytes * KP_INTEGER_PANEL;
  const char *w =
      work->w.data + (column * work->w.column_bytes) + (work->w.first * KP_INTEGER_PANEL * element);
  position at = {.w = {w, vectors > 2 * PANEL_VECTORS ? w + (2 * panel_stride) : w},
                 .panel_stride = panel_stride};
  KP_UNROLL for (int i = 0; i < rows; i++) at.x[i] = work->x.at[row + i];
  if (work->outputs_are_far) prefetch_outputs(rows, vectors, &work->output, row, column);
  integer_sums sums;
  KP_UNROLL for (int j = 0; j < vectors; j++) {
    vec_bits start = {0};
    if (KP_X_FORM == BYTES_PLUS_128) {
      const size_t first = column + ((size_t)j * KP_LANES);
      start -= (vec_bits)vec_load((const char *)work->w.sums + (first * sizeof(int32_t))) << 7;
    }
    KP_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = start;
  }
  for (const size_t end = work->w.depth * x_bytes; at.offset != end;) {
    look_ahead(&next, at, vectors);
    KP_ROUND(rows, vectors, sums, at);
    advance(&at, vectors, ROUND_BYTES / KP_INTEGER_PANEL / element * x_bytes);
  }
#ifdef KP_UNPAIR
  KP_UNPAIR(rows, vectors, sums);
#endif
  write_integer_sums(rows, vectors, sums, work, row, column);
}

/* One tile's rows, over `columns`: a strip, or for a lone tile all of them. */
KP_INLINE void OWN(rows)(int rows, const kp_staged_work *work, size_t row, kp_range columns,
                         lookahead next) {
  const int vectors = KP_VECTORS + (rows <= 2) * (MOST_VECTORS - KP_VECTORS);
  const size_t wide = (size_t)vectors * KP_LANES, end = kp_round_up(columns.end, KP_INTEGER_PANEL);
  size_t column = columns.begin;
  for (; column + wide <= end; column += wide) OWN(tile)(rows, vectors, work, row, column, next);
  if (wide > 32 && column + 32 <= end) {
    OWN(tile)(rows, 32 / KP_LANES, work, row, column, next);
    column += 32;
  }
  if (wide > 16 && column < end) OWN(tile)(rows, PANEL_VECTORS, work, row, column, next);
}

static void OWN(any_rows)(size_t rows, const kp_staged_work *work, size_t row, kp_range columns,
                          lookahead next) {
  _Static_assert(KP_ROWS <= MOST_ROWS && MOST_ROWS == 6, "one line for each row count");
  if (rows == 1) OWN(rows)(1, work, row, columns, next);
  if (rows == 2) OWN(rows)(2, work, row, columns, next);
  if (KP_ROWS >= 3 && rows == 3) OWN(rows)(3, work, row, columns, next);
  if (KP_ROWS >= 4 && rows == 4) OWN(rows)(4, work, row, columns, next);
  if (KP_ROWS >= 5 && rows == 5) OWN(rows)(5, work, row, columns, next);
  if (KP_ROWS >= 6 && rows == 6) OWN(rows)(6, work, row, columns, next);
}

static void OWN(accumulate)(const kp_staged_work *work) {
  run_strips(work, KP_ROWS, (size_t)KP_VECTORS * KP_LANES, OWN(any_rows));
}

static void OWN(stage)(const kp_staged_work *work) { quantize(work, KP_X_FORM, 1); }

static void OWN(stage_tiles)(const kp_tile_line *line) { quantize_tiles(line, KP_X_FORM, 1); }

static void OWN(scales)(const char *mantissas, const char *exponents, kp_range scales, float *to) {
  read_scales(scheme_of(KP_X_FORM), mantissas, exponents, scales, to);
}

const kp_staged_kernels KP_TILE = {.tile_rows = KP_ROWS,
                                   .strip = (size_t)KP_VECTORS * KP_LANES,
                                   .x_bytes = KP_X_FORM <= BYTES_PLUS_128 ? 1 : 2,
                                   .scratch_bytes = QUANTIZING_BYTES,
                                   .interleaved = 1,
                                   .read_scales = OWN(scales),
                                   .stage = OWN(stage),
                                   .stage_tiles = OWN(stage_tiles),
                                   .accumulate = OWN(accumulate),
                                   .activate = activate_quickly};

#undef OWN
#undef KP_TILE
#undef KP_X_FORM
#undef KP_ROUND
