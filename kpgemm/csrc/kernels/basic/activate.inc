/* Activates an array in place. */
#include "kpgemm.h"

#include "kernels/vec/activations.inc"

KP_INLINE void activate_all(kp_activation activation, float *values, size_t count) {
  for (; count >= KP_LANES; count -= KP_LANES, values += KP_LANES) {
    vec_store(values, activated(activation, vec_load(values)));
  }
  if (count) vec_store_some(values, activated(activation, vec_load_first(values, count)), count);
}

static void activate(kp_activation activation, float *values, size_t count) {
  if (activation == KP_RELU) activate_all(KP_RELU, values, count);
  if (activation == KP_GELU) activate_all(KP_GELU, values, count);
  if (activation == KP_GELU_TANH) activate_all(KP_GELU_TANH, values, count);
  if (activation == KP_SIGMOID) activate_all(KP_SIGMOID, values, count);
  if (activation == KP_TANH) activate_all(KP_TANH, values, count);
  if (activation == KP_SILU) activate_all(KP_SILU, values, count);
}
