/* What AVX2 and AVX-512 share. */
#ifndef KPGEMM_KERNELS_VEC_X86_H
#define KPGEMM_KERNELS_VEC_X86_H

#include <immintrin.h>

#include "kernels/vec.h"

#define KP_EVEN_OR_ODD(i, odd) (((i) & ~1) + (odd))
#define KP_BYTES_OF_GROUP(i, size) (0x03020100 + (0x04040404 * ((i) / (size))))

/* The even or the odd lanes, each twice. */
KP_INLINE vec vec_doubled(vec both, bool odd) {
  return odd ? KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 1)
             : KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 0);
}

#ifdef __AVX__
/* Compilers pick FMA forms that move the accumulators about, and then spill them. */
KP_INLINE vec vec_accumulate(vec a, vec b, vec sum) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

/* Compilers make a shuffle of this, which takes a port from the FMAs; as a load it takes none. */
KP_INLINE vec vec_load_doubled(const float *from, bool odd) {
  vec doubled;
  if (odd) {
    __asm__("vmovshdup %1, %0" : "=v"(doubled) : "m"(*(const float (*)[KP_LANES])from));
  } else {
    __asm__("vmovsldup %1, %0" : "=v"(doubled) : "m"(*(const float (*)[KP_LANES])from));
  }
  return doubled;
}
#else /* the same in C, for running under emulated intrinsics */
KP_INLINE vec vec_accumulate(vec a, vec b, vec sum) { return (a * b) + sum; }

KP_INLINE vec vec_load_doubled(const float *from, bool odd) {
  return vec_doubled(vec_load(from), odd);
}
#endif

KP_INLINE double load_pair(const void *from) {
  double pair;
  memcpy(&pair, from, sizeof pair);
  return pair;
}

#endif
