/* What every tile does around its multiply-adds: prefetch, and write the output. */

/* A copy of the tile's output fields, which stores through `y` cannot be suspected of changing. */
typedef struct {
  float *y;
  size_t stride;
  const float *bias, *addend;
  bool relu;
} output;

KP_INLINE output output_at(const kp_tile *tile, size_t column) {
  return (output){tile->y + column, tile->y_stride, tile->bias ? tile->bias + column : NULL,
                  tile->addend ? tile->addend + column : NULL, tile->relu};
}

KP_INLINE vec load_some(const float *from, size_t count) {
  return count >= KP_LANES ? vec_load(from) : vec_load_first(from, count);
}

/* Finishes and stores `rows` rows of `across` vectors, of which `count` lanes are outputs. */
KP_INLINE void write_output(output to, vec *sums, size_t rows, size_t across, size_t count) {
  const size_t total = rows * across;
  if (to.bias) {
    KP_UNROLL for (size_t i = 0; i < total; i++) {
      sums[i] += load_some(to.bias + (i % across * count), count);
    }
  }
  if (to.addend) {
    KP_UNROLL for (size_t i = 0; i < total; i++) {
      sums[i] += load_some(to.addend + (i / across * to.stride) + (i % across * count), count);
    }
  }
  if (to.relu) {
    KP_UNROLL for (size_t i = 0; i < total; i++) sums[i] = vec_at_least(sums[i], vec_all(0));
  }
  KP_UNROLL for (size_t i = 0; i < total; i++) {
    float *y = to.y + (i / across * to.stride) + (i % across * count);
    vec sum = sums[i];
    if (count == KP_LANES) {
      vec_store(y, sum);
    } else {
      memcpy(y, &sum, count * sizeof *y);
    }
  }
}

/* An integer, since it runs past the end of the weight. */
typedef struct {
  uintptr_t at;
  size_t step, jump, turn;
} cursor;

/* For a loop that counts down from `rounds` and takes `round_bytes` of each of `panels` panels. */
KP_INLINE cursor start_cursor(const kp_tile *tile, const char *w, size_t panels, size_t rounds,
                              size_t round_bytes) {
  kp_prefetch plan = tile->prefetch;
  return (cursor){
      .at = (uintptr_t)w + plan.ahead,
      .step = round_bytes >= KP_CACHE_LINE ? plan.step : plan.step * round_bytes / KP_CACHE_LINE,
      .jump = (panels * tile->panel_stride) - (rounds * round_bytes),
      .turn = plan.wraps ? plan.ahead / round_bytes : 0};
}

KP_INLINE void prefetch_round(cursor *next, size_t rounds_left, int panels, size_t panel_stride,
                              int round_bytes) {
  if (rounds_left == next->turn) next->at += next->jump;
  const int lines = (round_bytes + KP_CACHE_LINE - 1) / KP_CACHE_LINE;
  KP_UNROLL for (int line = 0; line < lines; line++) {
    KP_UNROLL for (int p = 0; p < panels; p++) {
      __builtin_prefetch((const void *)(next->at + (p * panel_stride)));  // NOLINT(*-int-to-ptr)
    }
    next->at += next->step;
    __asm__("" : "+r"(next->at));
  }
}
