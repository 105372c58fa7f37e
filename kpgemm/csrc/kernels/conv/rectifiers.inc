/* The activations that only convolutions have. A NaN comes through each. */

KP_INLINE vec clamped(vec x, float high) {
  return vec_at_most(vec_at_least(x, vec_all(0)), vec_all(high));
}

KP_INLINE vec rectified(kp_rectifier rectifier, float slope, vec x) {
  if (rectifier == KP_RELU6) return clamped(x, 6);
  if (rectifier == KP_LEAKY_RELU) return vec_select(x < 0, x * slope, x);
  return x * clamped(vec_fma(x, vec_all(1.0F / 6), vec_all(0.5F)), 1);
}

KP_INLINE void rectify_all(kp_rectifier rectifier, float slope, float *values, size_t count) {
  for (; count >= KP_LANES; count -= KP_LANES, values += KP_LANES) {
    vec_store(values, rectified(rectifier, slope, vec_load(values)));
  }
  if (count)
    vec_store_some(values, rectified(rectifier, slope, vec_load_first(values, count)), count);
}

static void rectify(kp_rectifier rectifier, float slope, float *values, size_t count) {
  if (rectifier == KP_RELU6) rectify_all(KP_RELU6, slope, values, count);
  if (rectifier == KP_HARD_SWISH) rectify_all(KP_HARD_SWISH, slope, values, count);
  if (rectifier == KP_LEAKY_RELU) rectify_all(KP_LEAKY_RELU, slope, values, count);
}
