/* Between 32-bit lanes and integers of `element` bytes. Narrowing keeps the low bits. */
#ifndef KPGEMM_KERNELS_INTEGER_LANES_H
#define KPGEMM_KERNELS_INTEGER_LANES_H

typedef int8_t lane_bytes __attribute__((vector_size(KP_LANES), aligned(1), may_alias));
typedef int16_t lane_shorts __attribute__((vector_size(2 * KP_LANES), aligned(1), may_alias));

typedef int16_t vec_shorts __attribute__((vector_size(sizeof(vec))));

/* Every other signed byte, widened to 16 bits. */
KP_INLINE vec_bits vec_odd_bytes(vec bytes) { return (vec_bits)((vec_shorts)bytes >> 8); }

KP_INLINE vec_bits vec_even_bytes(vec bytes) { return vec_odd_bytes((vec)((vec_bits)bytes << 8)); }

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

/* The same for as many vectors as fill one when they are narrowed. */
KP_INLINE void vec_store_narrowed(char *to, const vec_mask *lanes, size_t element) {
#if defined(__AVX512BW__) /* which has fewer shuffles to do if it joins them first */
  const __m512i low = _mm512_set1_epi64(element == 1 ? 0x0c0804000c080400 : 0x0d0c090805040100);
  __m512i joined = _mm512_shuffle_epi8((__m512i)lanes[0], low);
  KP_UNROLL for (size_t i = 1; i < 4 / element; i++) {
    const __mmask64 place = element == 1 ? 0x000f000f000f000fU << (4 * i) : 0xff00ff00ff00ff00U;
    joined = _mm512_mask_shuffle_epi8(joined, place, (__m512i)lanes[i], low);
  }
  const vec_mask order = element == 1
                             ? (vec_mask){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}
                             : (vec_mask){0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  _mm512_storeu_si512(to, _mm512_permutexvar_epi32((__m512i)order, joined));
#elif defined(__AVX2__)
  const __m256i low = _mm256_set1_epi64x(element == 1 ? 0x0c0804000c080400 : 0x0d0c090805040100);
  __m256i parts[4];
  KP_UNROLL for (size_t i = 0; i < 4 / element; i++) {
    parts[i] = _mm256_shuffle_epi8((__m256i)lanes[i], low);
  }
  if (element == 1) {
    parts[0] = _mm256_blend_epi32(parts[0], parts[1], 0xaa);
    parts[1] = _mm256_blend_epi32(parts[2], parts[3], 0xaa);
  }
  const vec_mask order =
      element == 1 ? (vec_mask){0, 4, 1, 5, 2, 6, 3, 7} : (vec_mask){0, 1, 4, 5, 2, 3, 6, 7};
  const __m256i joined = _mm256_blend_epi32(parts[0], parts[1], 0xcc);
  _mm256_storeu_si256((void *)to, _mm256_permutevar8x32_epi32(joined, (__m256i)order));
#else
  KP_UNROLL for (size_t i = 0; i < 4 / element; i++) {
    vec_store_integers(to + (i * KP_LANES * element), lanes[i], element);
  }
#endif
}

#endif
