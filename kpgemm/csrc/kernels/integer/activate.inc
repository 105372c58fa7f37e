/* The activations, with a GELU of half the instructions: the exact one would take a quarter as long
 * as the product before it. KP_ACTIVATE may name a function for the others. */
#include "kernels/basic/basic.h"

#ifndef KP_ACTIVATE
#include "kernels/vec/activations.inc"
#define KP_ACTIVATE kp_basic()->activate
#endif

/* max(x, 0) - a 2^P(a) for a = |x|, within 1e-6. P is a minimax fit of the normal tail's log. */
KP_INLINE vec quick_gelu(vec x) {
  static const float logarithm[] = {-0.000484585587F, 0.00717203582F, -0.0520736673F,
                                    -0.459683692F,    -1.15095561F,   -1.00000733F};
  static const float power[] = {0.00957012925F, 0.0559179439F, 0.24024745F, 0.693121805F,
                                0.999999261F};
  const float to_exponent = 0x1.8p23F + 127; /* adding it rounds, and leaves the exponent's bits */
  const vec a = vec_at_most(vec_abs(x), vec_all(10)), exponent = polynomial(a, logarithm, 6);
  const vec shifted = exponent + to_exponent, rest = exponent - (shifted - to_exponent);
  const vec scaled = a * (vec)((vec_bits)shifted << 23);
  return vec_fma(-scaled, polynomial(rest, power, 5), vec_at_least(x, vec_all(0)));
}

static void activate_quickly(kp_nonlinearity activation, float *values, size_t count) {
  if (activation.kind != KP_GELU) {
    KP_ACTIVATE(activation, values, count);
    return;
  }
  for (; count >= KP_LANES; count -= KP_LANES, values += KP_LANES) {
    vec_store(values, quick_gelu(vec_load(values)));
  }
  if (count) vec_store_first(values, quick_gelu(vec_load_first(values, count)), count);
}
