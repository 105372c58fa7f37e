#ifndef KPGEMM_KERNELS_VEC_AVX512_H
#define KPGEMM_KERNELS_VEC_AVX512_H

#define KP_ISA avx512
#define KP_REGISTERS 32
#define KP_LANES 16
#include "kernels/vec/x86.h"

KP_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
#define vec_fused_fma vec_fma

/* A NaN in `value` comes through. */
KP_INLINE vec vec_at_least(vec value, vec bound) { return _mm512_max_ps(bound, value); }
KP_INLINE vec vec_at_most(vec value, vec bound) { return _mm512_min_ps(bound, value); }

KP_INLINE vec vec_load_first(const float *from, size_t count) {
  return _mm512_maskz_loadu_ps((__mmask16)((1U << count) - 1), from);
}

KP_INLINE void vec_store_first(float *to, vec value, size_t count) {
  _mm512_mask_storeu_ps(to, (__mmask16)((1U << count) - 1), value);
}

/* Two, four or eight values, each over `size` lanes. */
KP_INLINE vec vec_spread(const float *from, int size) {
  if (size == 2) {
    vec values = vec_load_first(from, 8);
    return KP_SHUFFLE(values, values, KP_GROUP_OF, 2);
  }
  vec values = size == 8 ? vec_all_pairs(from) : (vec)_mm512_broadcast_f32x4(_mm_loadu_ps(from));
  return (vec)_mm512_shuffle_epi8((__m512i)values,
                                  (__m512i)(vec_mask){KP_EACH_LANE(KP_BYTES_OF_GROUP, size)});
}

/* In every four lanes, the first two change places with the others. */
KP_INLINE vec vec_swap_pairs(vec values) {
  return (vec)_mm512_shuffle_epi8((__m512i)values,
                                  (__m512i)(vec_mask){KP_EACH_LANE(KP_BYTES_OF_OTHER_PAIR, 0)});
}

KP_INLINE vec vec_load_f16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

/* One shuffle, where widening and shifting would be two operations. */
#define KP_IN_HIGH_HALF(i, unused) ((i) << 16)
KP_INLINE vec vec_load_bf16(const void *from) {
  return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa,
                                             (__m512i)(vec_mask){KP_EACH_LANE(KP_IN_HIGH_HALF, 0)},
                                             _mm512_castsi256_si512(_mm256_loadu_si256(from)));
}

/* One vector's columns from two rows of a 16-wide panel, the two rows paired in each lane. */
#define KP_BOTH_ROWS(i, unused) ((i) + (((i) + 16) << 16))
KP_INLINE vec vec_load_bf16_pairs(const void *from) {
  return (vec)_mm512_permutexvar_epi16((__m512i)(vec_mask){KP_EACH_LANE(KP_BOTH_ROWS, 0)},
                                       (__m512i)vec_load(from));
}

KP_INLINE vec vec_dot_bf16(vec a, vec b, vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

#endif
