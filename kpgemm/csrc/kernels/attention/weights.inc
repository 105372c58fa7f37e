/* The softmax of a tile, which turns its scores into weights. */
#ifndef KPGEMM_KERNELS_ATTENTION_WEIGHTS_INC
#define KPGEMM_KERNELS_ATTENTION_WEIGHTS_INC

/* Every weight, and so the total that divides it, is this many times too large. Otherwise the least
 * weights give subnormal products, which are very slow on x86. */
static const float WEIGHT_GAIN = 0x1p16F;

/* The degree of the exponential's polynomial. Its relative error is 2e-3, 1e-4 or 2e-7. */
typedef enum { ROUGH = 2, FAIR = 3, FINE = 5 } degree;

/* gain * exp(x) for x <= 0. It is 0 where exp(x) is below the normal range, and NaN stays. The
 * activations' exp is more exact than a softmax needs. */
KP_INLINE vec quick_exp(vec x, float gain, degree terms) {
  static const float power_of_two[][FINE + 1] = {
      [ROUGH] = {0.239864029F, 0.702941794F, 1},
      [FAIR] = {0.0550089F, 0.242210961F, 0.693282928F, 1},
      [FINE] = {0.00132647273F, 0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F, 1}};
  const float to_exponent = 0x1.8p23F + 127; /* adding it rounds, and leaves the exponent's bits */
  const vec log2_e = vec_all(1.44269504F);
  x = vec_at_least(x, vec_all(-88));
  const vec shifted = vec_fma(x, log2_e, vec_all(to_exponent));
  const vec fraction = vec_fma(x, log2_e, to_exponent - shifted);
  vec sum = vec_all(power_of_two[terms][0] * gain);
  KP_UNROLL for (int i = 1; i <= (int)terms; i++) {
    sum = vec_fma(sum, fraction, vec_all(power_of_two[terms][i] * gain));
  }
  return sum * (vec)((vec_bits)shifted << 23);
}

/* The peaks so far, raised to those of `keys` more rows of scores. */
KP_INLINE void find_peaks(const float *scores, size_t keys, kp_running_softmax softmax, int vectors,
                          vec *peaks) {
  const size_t width = (size_t)vectors * KP_LANES;
  vec others[KP_TILE_VECTORS]; /* two chains hide the latency */
  KP_UNROLL for (int v = 0; v < vectors; v++) {
    peaks[v] = others[v] = vec_load(softmax.peak + ((size_t)v * KP_LANES));
  }
  for (const float *low = scores, *high = scores + (keys / 2 * width);
       high < scores + (keys * width); low += width, high += width) {
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      peaks[v] = vec_at_least(peaks[v], vec_load(low + ((size_t)v * KP_LANES)));
      others[v] = vec_at_least(others[v], vec_load(high + ((size_t)v * KP_LANES)));
    }
  }
  KP_UNROLL for (int v = 0; v < vectors; v++) peaks[v] = vec_at_least(peaks[v], others[v]);
}

/* Adds a block's totals, which are relative to its `peaks`. */
KP_INLINE void advance_softmax(kp_running_softmax softmax, int vectors, const vec *peaks,
                               const vec *totals) {
  KP_UNROLL for (int v = 0; v < vectors; v++) {
    const size_t lane = (size_t)v * KP_LANES;
    const vec decay = quick_exp(vec_load(softmax.peak + lane) - peaks[v], 1, FINE);
    vec_store(softmax.decay + lane, decay);
    vec_store(softmax.peak + lane, peaks[v]);
    vec_store(softmax.total + lane, vec_fma(vec_load(softmax.total + lane), decay, totals[v]));
  }
}

#endif
