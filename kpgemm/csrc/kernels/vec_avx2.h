#ifndef KPGEMM_KERNELS_VEC_AVX2_H
#define KPGEMM_KERNELS_VEC_AVX2_H

#define KP_LANES 8
#include "kernels/vec_x86.h"

KP_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
#define vec_fused_fma vec_fma

/* A NaN in `value` comes through. */
KP_INLINE vec vec_at_least(vec value, vec bound) { return _mm256_max_ps(bound, value); }
KP_INLINE vec vec_at_most(vec value, vec bound) { return _mm256_min_ps(bound, value); }

KP_INLINE vec vec_load_first(const float *from, size_t count) {
  return _mm256_maskload_ps(from,
                            (__m256i)((vec_mask){KP_EACH_LANE(KP_GROUP_OF, 1)} < (int32_t)count));
}

KP_INLINE __m256i load_twice(const void *from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

KP_INLINE vec vec_all_pairs(const void *from) { return (vec)_mm256_set1_pd(load_pair(from)); }

/* Two or four values, each over `size` lanes. On Zen the byte shuffle has a pipe that FMAs do not
 * use, and the float one has none. */
KP_INLINE vec vec_spread(const float *from, int size) {
  vec values = size == 4 ? vec_all_pairs(from) : (vec)load_twice(from);
  return (vec)_mm256_shuffle_epi8((__m256i)values,
                                  (__m256i)(vec_mask){KP_EACH_LANE(KP_BYTES_OF_GROUP, size)});
}

KP_INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

/* One shuffle, where widening and shifting would be two operations. */
#define KP_TO_HIGH_HALF(i, unused) (0x01008080 + (0x02020000 * (i)))
KP_INLINE vec vec_load_bf16(const void *from) {
  return (vec)_mm256_shuffle_epi8(load_twice(from),
                                  (__m256i)(vec_mask){KP_EACH_LANE(KP_TO_HIGH_HALF, 0)});
}

#endif
