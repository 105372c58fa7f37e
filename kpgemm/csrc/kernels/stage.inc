/* Passes over x. Weights are never staged. */

static float sum_squares(const float *values, size_t count) {
  vec sums[UNROLL] = {{0}};
  size_t i = 0;
  for (; i + ((size_t)UNROLL * KP_LANES) <= count; i += (size_t)UNROLL * KP_LANES) {
    KP_UNROLL for (size_t u = 0; u < UNROLL; u++) {
      vec value = vec_load(values + i + (u * KP_LANES));
      sums[u] = vec_fma(value, value, sums[u]);
    }
  }
  for (; i < count; i += KP_LANES) {
    vec value = load_some(values + i, count - i);
    sums[0] = vec_fma(value, value, sums[0]);
  }
  return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

#ifdef KP_HAS_PAIRS
#define KP_TWIN_LANE(i, half) \
  (((i) % 2 * KP_LANES) + (((2 * (half)) + ((i) / 2 % 2)) * KP_LANES / 4) + ((i) / 4))

/* For each two steps, one vector for each two rows. Every four lanes hold both rows at one value of
 * k of the first step, then at one of the second. A last odd row is its own twin. */
static void stage_twins(const kp_staging *staging) {
  const kp_staging from = *staging;
  const size_t twins = (from.rows + 1) / 2, step = twins * KP_LANES;
  for (size_t i = 0; i < twins; i++) {
    const float *first = from.x + (2 * i * from.x_stride);
    const float *second = (2 * i) + 1 < from.rows ? first + from.x_stride : first;
    float *to = (float *)from.staged + (i * KP_LANES);
    for (size_t k = 0; k < from.depth; k += KP_LANES, to += 2 * step) {
      vec a = load_some(first + k, from.depth - k), b = load_some(second + k, from.depth - k);
      vec_store(to, KP_SHUFFLE(a, b, KP_TWIN_LANE, 0));
      vec_store(to + step, KP_SHUFFLE(a, b, KP_TWIN_LANE, 1));
    }
  }
}
#endif

#ifdef KP_WINOGRAD_ROWS
#define KP_STARTS_STEP(i, end) (-((i) % 3 == 0 && (i) < (end)))

/* Scales each row to the weights' size and sums its x0 * x1. The rows take turns, a round at a
 * time, so that the tile reads one stream; each store's surplus is overwritten by the next. */
static void stage_winograd(const kp_staging *staging) {
  const kp_staging from = *staging;
  const size_t paired = from.depth - (from.depth % 3);
  float *to = from.staged;
  vec pairs[KP_WINOGRAD_ROWS] = {{0}};
  for (size_t k = 0; k < from.depth; k += WINOGRAD_ROUND) {
    KP_UNROLL for (size_t i = 0; i < KP_WINOGRAD_ROWS; i++) {
      if (i >= from.rows) continue;
      const float *x = from.x + (i * from.x_stride) + k, scale = from.row_terms[i].scale;
      vec scaled = load_some(x, from.depth - k) * scale;
      vec_store(to, scaled);
      to += WINOGRAD_ROUND;
      /* A first value that is past the last whole step meets a zero. */
      if (k < paired) pairs[i] = vec_fma(scaled, load_some(x + 1, paired - k - 1), pairs[i]);
    }
  }
  const vec_mask firsts = {KP_EACH_LANE(KP_STARTS_STEP, WINOGRAD_ROUND)};
  KP_UNROLL for (size_t i = 0; i < KP_WINOGRAD_ROWS; i++) {
    if (i >= from.rows) continue;
    from.row_terms[i].term =
        vec_sum(vec_select(firsts, pairs[i], vec_all(0))) * from.row_terms[i].scale;
  }
}
#endif

#ifdef KP_HAS_BF16_DOT
/* Rounds x to bfloat16, ties to even. */
static void stage_bf16(const kp_staging *staging) {
  typedef uint16_t halves __attribute__((vector_size(2 * KP_LANES)));
  const kp_staging from = *staging;
  for (size_t i = 0; i < from.rows; i++) {
    for (size_t k = 0; k < from.depth; k += KP_LANES) {
      vec x = load_some(from.x + (i * from.x_stride) + k, from.depth - k);
      vec_bits bits = (vec_bits)x, rounded = bits + 0x7fff + ((bits >> 16) & 1);
      bits = (vec_bits)vec_select(x != x, (vec)(bits | 0x400000), (vec)rounded);
      halves narrow = __builtin_convertvector(bits >> 16, halves);
      memcpy((char *)from.staged + (i * from.staged_stride) + (k * sizeof(uint16_t)), &narrow,
             sizeof narrow);
    }
  }
}
#endif
