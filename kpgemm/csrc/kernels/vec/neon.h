#ifndef KPGEMM_KERNELS_VEC_NEON_H
#define KPGEMM_KERNELS_VEC_NEON_H

#define KP_ISA neon
#define KP_REGISTERS 32

#include <arm_neon.h>

#include "kernels/vec/four.h"

KP_INLINE vec vec_fma(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
#define vec_fused_fma vec_fma
#define vec_accumulate vec_fma

/* A NaN in `value` comes through. */
KP_INLINE vec vec_at_least(vec value, vec bound) { return vmaxq_f32(value, bound); }
KP_INLINE vec vec_at_most(vec value, vec bound) { return vminq_f32(value, bound); }

KP_INLINE vec vec_load_f16(const void *from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

KP_INLINE vec vec_load_bf16(const void *from) {
  return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(from), 16));
}

/* One vector's columns from two rows of a 16-wide panel, the two rows paired in each lane. */
KP_INLINE vec vec_load_bf16_pairs(const void *from) {
  const uint16_t *first = from;
  uint16x4_t unused = vcreate_u16(0);
  return vreinterpretq_f32_u16(vzip1q_u16(vcombine_u16(vld1_u16(first), unused),
                                          vcombine_u16(vld1_u16(first + 16), unused)));
}

/* In assembly, so that the file needs no flag that would let newer instructions in elsewhere. */
KP_INLINE vec vec_dot_bf16(vec a, vec b, vec sum) {
  __asm__(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

#endif
