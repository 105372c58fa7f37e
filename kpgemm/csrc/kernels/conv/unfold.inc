/* Runs are short, so each is copied in whole vectors, and the next one overwrites the excess. */

KP_INLINE void unfold_runs(const kp_unfolding line, size_t vectors) {
  float *to = line.to;
  for (size_t window = 0; window < line.windows; window++) {
    const float *row = line.x + (window * line.window_step);
    for (size_t i = 0; i < line.rows; i++, row += line.row_step) {
      for (size_t j = 0; j < line.columns; j++, to += line.length) {
        for (size_t at = 0; at < vectors * KP_LANES; at += KP_LANES) {
          vec_store(to + at, vec_load(row + (j * line.column_step) + at));
        }
      }
    }
  }
}

static void unfold(const kp_unfolding *line) {
  const size_t vectors = kp_ceil_div(line->length, KP_LANES);
  if (vectors == 1) unfold_runs(*line, 1);
  if (vectors == 2) unfold_runs(*line, 2);
  if (vectors > 2) unfold_runs(*line, vectors);
}
