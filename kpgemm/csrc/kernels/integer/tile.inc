/* The integer tile: a few rows of x against a strip of panels, over the whole segment.
 *
 * It is included once for each precision, with these defined:
 *   KP_TILE     the name of the descriptor
 *   KP_X_FORM   how x is staged
 *   KP_ROWS     the tile's height, and KP_VECTORS its width; one or two rows take four vectors
 *   KP_ROUND    the function that multiplies four rows of each panel: see `position`
 * and, if the sums are not yet complete after the last round, KP_AFTER_ROUNDS. */

#define OWN(name) KP_JOIN(KP_TILE, _##name)

KP_INLINE void OWN(tile)(int rows, int vectors, tile_place *place, lookahead next) {
  const size_t round_bytes =
      ROUND_BYTES / KP_INTEGER_PANEL / scheme_of(KP_X_FORM)->bytes * bytes_of(KP_X_FORM);
  const char *w = place->w;
  position at = {.w = {w, vectors > 2 * PANEL_VECTORS ? w + (2 * place->panel_stride) : w},
                 .panel_stride = place->panel_stride};
  KP_UNROLL for (int i = 0; i < rows; i++) at.x[i] = place->x[i];
  integer_sums sums;
  KP_UNROLL for (int j = 0; j < vectors; j++) {
    vec_bits start = {0};
    if (KP_X_FORM == BYTES_PLUS_128)
      start -= (vec_bits)vec_load(place->sums + (j * sizeof(vec))) << 7;
    KP_UNROLL for (int i = 0; i < rows; i++) sums[i][j] = start;
  }
  while (at.offset != place->end) {
    look_ahead(&next, at, vectors);
    KP_ROUND(rows, vectors, sums, at);
    advance(&at, rows, vectors, round_bytes);
  }
#ifdef KP_AFTER_ROUNDS
  KP_AFTER_ROUNDS(rows, vectors, sums, at);
#endif
  FORGET(*place);
  write_integer_sums(rows, vectors, sums, &place->output);
}

KP_INLINE void OWN(tiles)(int rows, int vectors, const kp_staged_work *work, tile_run *run,
                          size_t column) {
  const kp_panels *w = &work->w;
  const size_t first = w->first * KP_INTEGER_PANEL * scheme_of(KP_X_FORM)->bytes;
  tile_place place = {work->x.at + run->row,
                      w->data + (column * w->column_bytes) + first,
                      (const char *)w->sums + (column * sizeof(int32_t)),
                      w->column_bytes * KP_INTEGER_PANEL,
                      w->depth * bytes_of(KP_X_FORM),
                      output_of_tile(work, run->row, column)};
  for (size_t left = run->tiles;;) {
    FORGET(place);
    if (work->outputs_are_far) prefetch_outputs(rows, vectors, &place.output.to);
    OWN(tile)(rows, vectors, &place, next_lookahead(work, run));
    if (--left == 0) return;
    place.x += rows;
    move_down(&place.output, (size_t)rows);
  }
}

/* The run's columns are a strip, or for a lone tile all of them. */
KP_INLINE void OWN(rows)(int rows, const kp_staged_work *work, tile_run *run) {
  const int vectors = KP_VECTORS + (rows <= 2) * (MOST_VECTORS - KP_VECTORS);
  const size_t wide = (size_t)vectors * KP_LANES;
  const size_t end = kp_round_up(run->columns.end, KP_INTEGER_PANEL);
  size_t column = run->columns.begin;
  for (; column + wide <= end; column += wide) OWN(tiles)(rows, vectors, work, run, column);
  if (wide > 32 && column + 32 <= end) {
    OWN(tiles)(rows, 32 / KP_LANES, work, run, column);
    column += 32;
  }
  if (wide > 16 && column < end) OWN(tiles)(rows, PANEL_VECTORS, work, run, column);
  run->row += (size_t)rows * run->tiles;
}

static void OWN(any_rows)(size_t rows, const kp_staged_work *work, tile_run *run) {
  _Static_assert(KP_ROWS <= MOST_ROWS && MOST_ROWS == 6, "one line for each row count");
  if (rows == 1) OWN(rows)(1, work, run);
  if (rows == 2) OWN(rows)(2, work, run);
  if (KP_ROWS >= 3 && rows == 3) OWN(rows)(3, work, run);
  if (KP_ROWS >= 4 && rows == 4) OWN(rows)(4, work, run);
  if (KP_ROWS >= 5 && rows == 5) OWN(rows)(5, work, run);
  if (KP_ROWS >= 6 && rows == 6) OWN(rows)(6, work, run);
}

static void OWN(accumulate)(const kp_staged_work *work) {
  const size_t round_depth = ROUND_BYTES / KP_INTEGER_PANEL / scheme_of(KP_X_FORM)->bytes;
  run_strips(work, KP_ROWS, (size_t)KP_VECTORS * KP_LANES, round_depth, OWN(any_rows));
}

static void OWN(stage)(const kp_staged_work *work) { quantize(work, KP_X_FORM, 1); }

static void OWN(stage_tiles)(const kp_tile_line *line) { quantize_tiles(line, KP_X_FORM, 1); }

static void OWN(scales)(const char *mantissas, const char *exponents, kp_range scales, float *to) {
  read_scales(scheme_of(KP_X_FORM), mantissas, exponents, scales, to);
}

const kp_staged_kernels KP_TILE = {
    .tile_rows = KP_ROWS,
    .strip = (size_t)KP_VECTORS * KP_LANES,
    .x_bytes = KP_X_FORM == BYTES || KP_X_FORM == BYTES_PLUS_128 ? 1 : 2,
    .header_bytes = KP_X_FORM == BYTES_WITH_NOTES ? 2 * sizeof(uint32_t) : 0,
    .scratch_bytes = QUANTIZING_BYTES,
    .interleaved = 1,
    .prefetches = true,
    .read_scales = OWN(scales),
    .stage = OWN(stage),
    .stage_tiles = OWN(stage_tiles),
    .accumulate = OWN(accumulate),
    .activate = activate_quickly};

#undef OWN
#undef KP_TILE
#undef KP_X_FORM
#undef KP_ROUND
