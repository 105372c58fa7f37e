/* Activates an array in place. A NaN comes through each activation. */
#include "kernels/output.h"

#include "kernels/vec/activations.inc"

KP_INLINE vec clamped(vec x, float high) {
  return vec_at_most(vec_at_least(x, vec_all(0)), vec_all(high));
}

KP_INLINE vec any_activated(unsigned kind, float slope, vec x) {
  if (kind == KP_RELU6) return clamped(x, 6);
  if (kind == KP_LEAKY_RELU) return vec_select(x < 0, x * slope, x);
  if (kind == KP_HARD_SWISH) return x * clamped(vec_fma(x, vec_all(1.0F / 6), vec_all(0.5F)), 1);
  return activated((kp_activation)kind, x);
}

KP_INLINE void activate_all(unsigned kind, float slope, float *values, size_t count) {
  for (; count >= KP_LANES; count -= KP_LANES, values += KP_LANES) {
    vec_store(values, any_activated(kind, slope, vec_load(values)));
  }
  if (count)
    vec_store_first(values, any_activated(kind, slope, vec_load_first(values, count)), count);
}

/* Unrolling gives each activation a loop of its own. */
static void activate(kp_nonlinearity activation, float *values, size_t count) {
  KP_UNROLL for (unsigned kind = KP_RELU; kind <= KP_LEAKY_RELU; kind++) {
    if (activation.kind == kind) activate_all(kind, activation.slope, values, count);
  }
}
