#ifndef KPGEMM_KERNELS_VEC_PORTABLE_H
#define KPGEMM_KERNELS_VEC_PORTABLE_H

#define KP_ISA portable
#define KP_REGISTERS 16
#include "kernels/vec/four.h"

KP_INLINE vec vec_fma(vec a, vec b, vec c) { return (a * b) + c; }
#define vec_accumulate vec_fma

/* For formulas that rely on the product not being rounded. */
KP_INLINE vec vec_fused_fma(vec a, vec b, vec c) {
  for (int i = 0; i < KP_LANES; i++) c[i] = (float)(((double)a[i] * b[i]) + c[i]);
  return c;
}

/* A NaN in `value` comes through. */
KP_INLINE vec vec_at_least(vec value, vec bound) { return vec_select(value < bound, bound, value); }
KP_INLINE vec vec_at_most(vec value, vec bound) { return vec_select(value > bound, bound, value); }

KP_INLINE vec_bits load_halves(const void *from) {
  uint16_t halves __attribute__((vector_size(8)));
  memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, vec_bits);
}

KP_INLINE vec vec_load_f16(const void *from) {
  vec_bits halves = load_halves(from), size = halves & 0x7fff;
  vec_bits rebias = ((vec_bits)(size >= 0x7c00) & (112U << 23)) + (112U << 23);
  vec subnormal = __builtin_convertvector((vec_mask)size, vec) * 0x1p-24F;
  vec value = vec_select(size < 0x400, subnormal, (vec)((size << 13) + rebias));
  return (vec)((vec_bits)value | ((halves & 0x8000) << 16));
}

KP_INLINE vec vec_load_bf16(const void *from) { return (vec)(load_halves(from) << 16); }

#endif
