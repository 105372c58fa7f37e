#include "kernels/basic/basic.h"
#include "kernels/basic/probes.inc"
#include "kernels/basic/sum.inc"
#include "kernels/basic/transpose.inc"

#include "kernels/basic/activate.inc"
#include "kernels/basic/arithmetic.inc"

static void widen(kp_dtype type, const void *from, size_t count, float *to) {
  const uint16_t *halves = from;
  for (size_t i = 0; i < count; i += KP_LANES) {
    vec_store(to + i, type == KP_FLOAT16 ? vec_load_f16(halves + i) : vec_load_bf16(halves + i));
  }
}

const kp_basic_kernels KP_DESCRIPTOR(kp_basic) = {KP_LANES, activate, transpose, sum_terms, widen,
                                                  spin,     read_all, calculate, stretch};
