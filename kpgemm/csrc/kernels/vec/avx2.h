#ifndef KPGEMM_KERNELS_VEC_AVX2_H
#define KPGEMM_KERNELS_VEC_AVX2_H

#define KP_ISA avx2
#define KP_REGISTERS 16
#define KP_LANES 8
#include "kernels/vec/x86.h"

KP_INLINE vec vec_fma(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
#define vec_fused_fma vec_fma

/* sum(i, j) += vector i at `a`, times the pair that `from(j)` points to, for i below 3 and j below
 * 4. `load_a` is an instruction. This takes all 16 registers, and compilers spill unless the four
 * that change are chosen for them. */
// clang-format off
#define KP_COLUMN_OF_THREE(j)                       \
  "vpbroadcastq %[b" #j "], %%ymm15\n\t"            \
  "vfmadd231ps %%ymm15, %%ymm12, %[s0" #j "]\n\t"   \
  "vfmadd231ps %%ymm15, %%ymm13, %[s1" #j "]\n\t"   \
  "vfmadd231ps %%ymm15, %%ymm14, %[s2" #j "]\n\t"
#define KP_SUMS_OF_THREE(sum, j) \
  [s0##j] "+x"(sum(0, j)), [s1##j] "+x"(sum(1, j)), [s2##j] "+x"(sum(2, j))
#define KP_THREE_BY_FOUR(sum, load_a, a, from)                                                \
  __asm__ volatile(                                                                           \
      load_a " (%[x]), %%ymm12\n\t" load_a " 32(%[x]), %%ymm13\n\t"                           \
      load_a " 64(%[x]), %%ymm14\n\t"                                                         \
      KP_COLUMN_OF_THREE(0) KP_COLUMN_OF_THREE(1) KP_COLUMN_OF_THREE(2) KP_COLUMN_OF_THREE(3) \
      : KP_SUMS_OF_THREE(sum, 0), KP_SUMS_OF_THREE(sum, 1),                                   \
        KP_SUMS_OF_THREE(sum, 2), KP_SUMS_OF_THREE(sum, 3)                                    \
      : [x] "r"(a), [b0] "m"(*from(0)), [b1] "m"(*from(1)), [b2] "m"(*from(2)),               \
        [b3] "m"(*from(3))                                                                    \
      : "xmm12", "xmm13", "xmm14", "xmm15")
// clang-format on

/* A NaN in `value` comes through. */
KP_INLINE vec vec_at_least(vec value, vec bound) { return _mm256_max_ps(bound, value); }
KP_INLINE vec vec_at_most(vec value, vec bound) { return _mm256_min_ps(bound, value); }

KP_INLINE __m256i first_lanes(size_t count) {
  return (__m256i)((vec_mask){KP_EACH_LANE(KP_GROUP_OF, 1)} < (int32_t)count);
}

KP_INLINE vec vec_load_first(const float *from, size_t count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}

KP_INLINE void vec_store_first(float *to, vec value, size_t count) {
  _mm256_maskstore_ps(to, first_lanes(count), value);
}

KP_INLINE __m256i load_twice(const void *from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

/* Two or four values, each over `size` lanes. On Zen the byte shuffle has a pipe that FMAs do not
 * use, and the float one has none. */
KP_INLINE vec vec_spread(const float *from, int size) {
  vec values = size == 4 ? vec_all_pairs(from) : (vec)load_twice(from);
  return (vec)_mm256_shuffle_epi8((__m256i)values,
                                  (__m256i)(vec_mask){KP_EACH_LANE(KP_BYTES_OF_GROUP, size)});
}

/* In every four lanes, the first two change places with the others. */
KP_INLINE vec vec_swap_pairs(vec values) {
  return (vec)_mm256_shuffle_epi8((__m256i)values,
                                  (__m256i)(vec_mask){KP_EACH_LANE(KP_BYTES_OF_OTHER_PAIR, 0)});
}

KP_INLINE vec vec_load_f16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

/* One shuffle, where widening and shifting would be two operations. */
#define KP_TO_HIGH_HALF(i, unused) (0x01008080 + (0x02020000 * (i)))
KP_INLINE vec vec_load_bf16(const void *from) {
  return (vec)_mm256_shuffle_epi8(load_twice(from),
                                  (__m256i)(vec_mask){KP_EACH_LANE(KP_TO_HIGH_HALF, 0)});
}

#endif
