/* What the floating-point tiles prefetch while they multiply. */

/* An integer, since it runs past the end of the weight. */
typedef struct {
  uintptr_t at;
  size_t step, jump, turn;
  kp_prefetch_level level;
  bool is_slow; /* it moves by a line a round at most, so one prefetch a round is enough */
} cursor;

/* For a loop that counts down from `rounds` and takes `round_bytes` of each panel. The next loop
 * starts `panels` further on. */
KP_INLINE cursor start_cursor(const kp_tile *tile, const char *w, size_t panels, size_t rounds,
                              size_t round_bytes) {
  kp_prefetch plan = tile->prefetch;
  const size_t round_step = plan.step * round_bytes / KP_CACHE_LINE;
  const bool is_slow = round_step <= KP_CACHE_LINE;
  return (cursor){.at = (uintptr_t)w + plan.ahead,
                  .step = is_slow ? round_step : plan.step,
                  .is_slow = is_slow,
                  .jump = (panels * tile->panel_stride) - (rounds * round_bytes),
                  .turn = plan.wraps ? plan.ahead / round_bytes : 0,
                  .level = plan.level};
}

KP_INLINE void prefetch_lines(cursor *next, int lines, int panels, size_t panel_stride,
                              bool into_l1) {
  KP_UNROLL for (int line = 0; line < lines; line++) {
    KP_UNROLL for (int p = 0; p < panels; p++) {
      if (into_l1) prefetch_to_l1(next->at + (p * panel_stride));
      if (!into_l1) prefetch_to_l2(next->at + (p * panel_stride));
    }
    next->at += next->step;
    __asm__("" : "+r"(next->at));
  }
}

KP_INLINE void prefetch_round(cursor *next, size_t rounds_left, int panels, size_t panel_stride,
                              int round_bytes) {
  if (next->level == KP_NO_PREFETCH) return;
  if (__builtin_expect(rounds_left == next->turn, 0)) {
    next->at += next->jump;
    __asm__ volatile("" : "+r"(next->at)); /* or each round would compute it */
  }
  const int lines = (round_bytes + KP_CACHE_LINE - 1) / KP_CACHE_LINE;
  if (next->level == KP_INTO_L1) {
    prefetch_lines(next, lines, panels, panel_stride, true);
  } else if (lines > 1 && next->is_slow) {
    prefetch_lines(next, 1, panels, panel_stride, false);
  } else {
    prefetch_lines(next, lines, panels, panel_stride, false);
  }
}

/* Stores leave in order, so a tile's misses in y can take as long as its arithmetic. */
KP_INLINE void prefetch_output(const kp_tile *tile, size_t row, size_t column, size_t count) {
  const float *y = tile->output.y + (row * tile->output.stride) + column;
  KP_UNROLL for (size_t i = 0; i < count; i += KP_CACHE_LINE / sizeof *y) {
    __builtin_prefetch(y + i, 0, 2);
  }
  __builtin_prefetch(y + count - 1, 0, 2);
}
