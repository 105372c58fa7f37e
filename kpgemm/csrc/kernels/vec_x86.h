/* What AVX2 and AVX-512 share. */
#ifndef KPGEMM_KERNELS_VEC_X86_H
#define KPGEMM_KERNELS_VEC_X86_H

#include <immintrin.h>

#include "kernels/vec.h"

#define KP_EVEN_OR_ODD(i, odd) (((i) & ~1) + (odd))
#define KP_BYTES_OF_GROUP(i, size) (0x03020100 + (0x04040404 * ((i) / (size))))

#ifdef __AVX__
/* Compilers pick FMA forms that move the accumulators about, and then spill them. */
KP_INLINE vec vec_accumulate(vec a, vec b, vec sum) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

/* The same for three sums, `apart` vectors apart. In one statement, or GCC cannot use all 16
 * registers of AVX2 without spilling. */
KP_INLINE void vec_accumulate_three(const vec *a, vec b, vec *sums, size_t apart) {
  vec first = sums[0], second = sums[apart], third = sums[2 * apart];
  __asm__ volatile("vfmadd231ps %6, %3, %0\n\tvfmadd231ps %6, %4, %1\n\tvfmadd231ps %6, %5, %2"
                   : "+&v"(first), "+&v"(second), "+&v"(third)
                   : "v"(a[0]), "v"(a[1]), "v"(a[2]), "v"(b));
  sums[0] = first;
  sums[apart] = second;
  sums[2 * apart] = third;
}

/* Loads the even or the odd lanes, each twice. Compilers make a shuffle of it, which takes a port
 * from the FMAs; as a load it takes none. */
KP_INLINE vec vec_load_doubled(const float *from, bool odd) {
  vec doubled;
  if (odd) {
    __asm__("vmovshdup %1, %0" : "=v"(doubled) : "m"(*(const vec *)from));
  } else {
    __asm__("vmovsldup %1, %0" : "=v"(doubled) : "m"(*(const vec *)from));
  }
  return doubled;
}
#else /* the same in C, for running under emulated intrinsics */
#define vec_accumulate(a, b, sum) (((a) * (b)) + (sum))
KP_INLINE void vec_accumulate_three(const vec *a, vec b, vec *sums, size_t apart) {
  for (size_t i = 0; i < 3; i++) sums[i * apart] += a[i] * b;
}
KP_INLINE vec vec_load_doubled(const float *from, bool odd) {
  vec both = vec_load(from);
  return odd ? KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 1)
             : KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 0);
}
#endif

KP_INLINE double load_pair(const void *from) {
  double pair;
  memcpy(&pair, from, sizeof pair);
  return pair;
}

#endif
