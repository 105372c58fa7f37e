/* The integer dot products of AVX2 and AVX-512. Compilers move accumulators about and then spill
 * them, so these are assembly. Emulation uses plain.h in its place. */
#ifndef KPGEMM_KERNELS_INTEGER_X86_H
#define KPGEMM_KERNELS_INTEGER_X86_H

#if !defined(__AVX__) || \
    (defined(KP_HAS_BYTE_DOT) && !defined(__AVXVNNI__) && !defined(__AVX512VNNI__))
#include "kernels/integer/plain.h"
#else

/* AVX-VNNI has the names of AVX-512's instructions, and another encoding. */
#if KP_LANES == 8
#define KP_VNNI(name) "%{vex%} " name
#else
#define KP_VNNI(name) name
#endif

#ifdef KP_HAS_BYTE_DOT
KP_INLINE vec_bits vec_dot_bytes(vec_bits sum, vec_bits x, vec_bits w) {
  __asm__ volatile(KP_VNNI("vpdpbusd") " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
}

KP_INLINE vec_bits vec_dot_shorts(vec_bits sum, vec_bits x, vec_bits w) {
  __asm__ volatile(KP_VNNI("vpdpwssd") " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
  return sum;
}
#else
KP_INLINE vec_bits vec_dot_shorts(vec_bits sum, vec_bits x, vec_bits w) {
  vec_bits pairs;
  __asm__ volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(pairs)
                   : "v"(x), "v"(w));
  return sum;
}

KP_INLINE vec_bits vec_dot_pairs(vec_bits sum, vec_bits w, vec_bits x) {
  vec_bits pairs;
  __asm__ volatile("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
                   : "+v"(sum), "=&v"(pairs)
                   : "v"(w), "v"(x), "v"((vec_bits){0} + 0x00010001U));
  return sum;
}

/* A bit for each lane. */
KP_INLINE unsigned vec_nonzero_lanes(vec_bits lanes) {
#if KP_LANES == 16
  return _mm512_test_epi32_mask((__m512i)lanes, (__m512i)lanes);
#else
  return (unsigned)_mm256_movemask_ps((vec)(lanes == 0)) ^ 0xffU;
#endif
}
#endif

#endif
#endif
