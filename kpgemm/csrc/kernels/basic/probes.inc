/* The two limits of the roofline. The volatile accesses keep the work from being optimized away. */

static double spin(size_t rounds) {
  enum { CHAINS = KP_REGISTERS * 3 / 4 };
  volatile float opaque = 0.5F;
  vec sums[CHAINS], half = vec_all(opaque), total = {0};
  KP_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vec_all(opaque);
  for (size_t round = 0; round < rounds; round++) {
#ifdef __aarch64__ /* where the FMA overwrites its addend */
    KP_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vec_fma(half, half, sums[i]);
#else
    KP_UNROLL for (int i = 0; i < CHAINS; i++) sums[i] = vec_fma(sums[i], half, half);
#endif
  }
  KP_UNROLL for (int i = 0; i < CHAINS; i++) total += sums[i];
  opaque = vec_sum(total);
  return 2.0 * CHAINS * KP_LANES * (double)rounds;
}

/* Several streams read faster than one. `count` is a multiple of 1024. */
static void read_all(const float *values, size_t count) {
  enum { STREAMS = 4, DEPTH = 2 };
  vec_bits seen[STREAMS][DEPTH] = {{{0}}}, total = {0};
  const size_t length = count / STREAMS;
  for (size_t at = 0; at < length; at += (size_t)DEPTH * KP_LANES) {
    KP_UNROLL for (size_t s = 0; s < STREAMS; s++) {
      KP_UNROLL for (size_t d = 0; d < DEPTH; d++) {
        seen[s][d] |= (vec_bits)vec_load(values + (s * length) + at + (d * KP_LANES));
      }
    }
  }
  KP_UNROLL for (int s = 0; s < STREAMS; s++) total |= seen[s][0] | seen[s][1];
  volatile float opaque = vec_sum((vec)total);
  (void)opaque;
}
