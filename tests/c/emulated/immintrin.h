/* The AVX-512 intrinsics that the kernels use, as plain loops, so that any CPU can test them. */
#ifndef KPGEMM_TESTS_EMULATED_IMMINTRIN_H
#define KPGEMM_TESTS_EMULATED_IMMINTRIN_H

#include <math.h>

#include "formats/half.h"

typedef float __m128 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint16_t __m256i __attribute__((vector_size(32), aligned(1), may_alias));
typedef float __m512 __attribute__((vector_size(64)));
typedef double __m512d __attribute__((vector_size(64)));
typedef uint8_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __mmask16;

#define RETURN_LANES(type, count, lane)                 \
  type result;                                          \
  for (int i = 0; i < (count); i++) result[i] = (lane); \
  return result

static inline __m128 _mm_loadu_ps(const float *from) { return *(const __m128 *)from; }
static inline __m256i _mm256_loadu_si256(const void *from) { return *(const __m256i *)from; }

static inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  RETURN_LANES(__m512, 16, fmaf(a[i], b[i], c[i]));
}
static inline __m512 _mm512_max_ps(__m512 a, __m512 b) {
  RETURN_LANES(__m512, 16, a[i] > b[i] ? a[i] : b[i]);
}
static inline __m512 _mm512_min_ps(__m512 a, __m512 b) {
  RETURN_LANES(__m512, 16, a[i] < b[i] ? a[i] : b[i]);
}
static inline __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const float *from) {
  RETURN_LANES(__m512, 16, (mask >> i) & 1 ? from[i] : 0);
}
static inline void _mm512_mask_storeu_ps(float *to, __mmask16 mask, __m512 values) {
  for (int i = 0; i < 16; i++) {
    if ((mask >> i) & 1) to[i] = values[i];
  }
}
static inline __m512d _mm512_set1_pd(double value) { RETURN_LANES(__m512d, 8, value); }
static inline __m512 _mm512_broadcast_f32x4(__m128 four) { RETURN_LANES(__m512, 16, four[i % 4]); }
static inline __m512i _mm512_shuffle_epi8(__m512i bytes, __m512i choice) {
  RETURN_LANES(__m512i, 64, choice[i] & 0x80 ? 0 : bytes[(i & 48) + (choice[i] & 15)]);
}
static inline __m512 _mm512_cvtph_ps(__m256i halves) {
  RETURN_LANES(__m512, 16, kp_widen_f16(halves[i]));
}
static inline __m512bh _mm512_castsi256_si512(__m256i halves) {
  RETURN_LANES(__m512bh, 32, halves[i % 16]);
}
static inline __m512bh _mm512_maskz_permutexvar_epi16(uint32_t mask, __m512i choice,
                                                      __m512bh halves) {
  RETURN_LANES(__m512bh, 32, (mask >> i) & 1 ? halves[((__m512bh)choice)[i] & 31] : 0);
}
static inline __m512bh _mm512_permutexvar_epi16(__m512i choice, __m512i halves) {
  RETURN_LANES(__m512bh, 32, ((__m512bh)halves)[((__m512bh)choice)[i] & 31]);
}
static inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  RETURN_LANES(__m512, 16,
               sum[i] + (kp_widen_bf16(a[(2 * i) + 1]) * kp_widen_bf16(b[(2 * i) + 1])) +
                   (kp_widen_bf16(a[2 * i]) * kp_widen_bf16(b[2 * i])));
}

static inline __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  RETURN_LANES(__m512bh, 32, kp_narrow_bf16(i < 16 ? low[i] : high[i - 16]));
}

#include "amx.h"

#endif
