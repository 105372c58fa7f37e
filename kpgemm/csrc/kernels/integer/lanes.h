/* Between 32-bit lanes and integers of `element` bytes. Narrowing keeps the low bits. */
#ifndef KPGEMM_KERNELS_INTEGER_LANES_H
#define KPGEMM_KERNELS_INTEGER_LANES_H

typedef int8_t lane_bytes __attribute__((vector_size(KP_LANES), aligned(1), may_alias));
typedef int16_t lane_shorts __attribute__((vector_size(2 * KP_LANES), aligned(1), may_alias));

#if defined(__AVX__) /* where GCC would convert one lane at a time */

KP_INLINE vec_mask vec_load_integers(const char *from, size_t element) {
  vec_mask wide;
  if (element == 1) {
    __asm__("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const char (*)[KP_LANES])from));
  } else {
    __asm__("vpmovsxwd %1, %0" : "=v"(wide) : "m"(*(const char (*)[2 * KP_LANES]) from));
  }
  return wide;
}

KP_INLINE vec_mask vec_integer_max(vec_mask a, vec_mask b) {
  __asm__("vpmaxsd %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
  return a;
}

KP_INLINE void vec_store_integers(char *to, vec_mask lanes, size_t element) {
#if KP_LANES == 16
  if (element == 1) _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)lanes));
  if (element == 2) _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)lanes));
#else
  const __m256i low = _mm256_shuffle_epi8(
      (__m256i)lanes, _mm256_set1_epi64x(element == 1 ? 0x0c080400 : 0x0d0c090805040100));
  const __m128i first = _mm256_castsi256_si128(low), second = _mm256_extracti128_si256(low, 1);
  if (element == 1) _mm_storel_epi64((void *)to, _mm_unpacklo_epi32(first, second));
  if (element == 2) _mm_storeu_si128((void *)to, _mm_unpacklo_epi64(first, second));
#endif
}

#else

KP_INLINE vec_mask vec_load_integers(const char *from, size_t element) {
  return __builtin_convertvector(
      element == 1 ? __builtin_convertvector(*(const lane_bytes *)from, lane_shorts)
                   : *(const lane_shorts *)from,
      vec_mask);
}

KP_INLINE vec_mask vec_integer_max(vec_mask a, vec_mask b) {
  return (vec_mask)vec_select(a > b, (vec)a, (vec)b);
}

KP_INLINE void vec_store_integers(char *to, vec_mask lanes, size_t element) {
  const lane_shorts shorts = __builtin_convertvector(lanes, lane_shorts);
  if (element == 1) *(lane_bytes *)to = __builtin_convertvector(shorts, lane_bytes);
  if (element == 2) *(lane_shorts *)to = shorts;
}

#endif
#endif
