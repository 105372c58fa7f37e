/* Activates an array in place. A NaN comes through each activation. */
#include "kernels/output.h"

#include "kernels/vec/activations.inc"

KP_INLINE vec clamped(vec x, float low, float high) {
  return vec_at_most(vec_at_least(x, vec_all(low)), vec_all(high));
}

/* `kind` is that of `f`, as a constant. */
KP_INLINE vec any_activated(unsigned kind, kp_nonlinearity f, vec x) {
  if (kind == KP_RELU6) return clamped(x, 0, 6);
  if (kind == KP_CLIP) return clamped(x, f.low, f.high);
  if (kind == KP_LEAKY_RELU) return vec_select(x < 0, x * f.slope, x);
  if (kind == KP_HARD_SWISH) return x * clamped(vec_fma(x, vec_all(1.0F / 6), vec_all(0.5F)), 0, 1);
  return activated((kp_activation)kind, x);
}

KP_INLINE void activate_all(unsigned kind, kp_nonlinearity f, float *values, size_t count) {
  for (; count >= KP_LANES; count -= KP_LANES, values += KP_LANES) {
    vec_store(values, any_activated(kind, f, vec_load(values)));
  }
  if (count) vec_store_first(values, any_activated(kind, f, vec_load_first(values, count)), count);
}

/* Unrolling gives each activation a loop of its own. */
static void activate(kp_nonlinearity activation, float *values, size_t count) {
  KP_UNROLL for (unsigned kind = KP_RELU; kind <= KP_CLIP; kind++) {
    if (activation.kind == kind) activate_all(kind, activation, values, count);
  }
}
