/* What AVX2 and AVX-512 share. */
#ifndef KPGEMM_KERNELS_VEC_X86_H
#define KPGEMM_KERNELS_VEC_X86_H

#include <immintrin.h>

#ifdef __AVX__
#define KP_OWN_LOAD_ALL 1
#endif
#include "kernels/vec/vec.h"

#define KP_BYTES_OF_OTHER_PAIR(i, unused) (0x03020100 + (0x04040404 * (((i) % 4) ^ 2)))
#define KP_BYTES_OF_GROUP(i, size) (0x03020100 + (0x04040404 * ((i) / (size))))

#ifdef __AVX__
/* Compilers pick FMA forms that move the accumulators about, and then spill them. */
KP_INLINE vec vec_accumulate(vec a, vec b, vec sum) {
  __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

/* The even or the odd lanes, each twice. Compilers make a shuffle of this, which takes a port from
 * the FMAs; as a load it takes none. */
KP_INLINE vec vec_load_doubled(const float *from, bool odd) {
  vec doubled;
  if (odd) {
    __asm__("vmovshdup %1, %0" : "=v"(doubled) : "m"(*(const float (*)[KP_LANES])from));
  } else {
    __asm__("vmovsldup %1, %0" : "=v"(doubled) : "m"(*(const float (*)[KP_LANES])from));
  }
  return doubled;
}

/* On Zen the integer broadcasts are loads alone. The float ones also take an add pipe. */
KP_INLINE vec vec_load_all(const void *from) {
  vec all;
  __asm__("vpbroadcastd %1, %0" : "=v"(all) : "m"(*(const char (*)[4])from));
  return all;
}

KP_INLINE vec vec_all_pairs(const void *from) {
  vec all;
  __asm__("vpbroadcastq %1, %0" : "=v"(all) : "m"(*(const char (*)[8])from));
  return all;
}
#else /* the same in C, for running under emulated intrinsics */
KP_INLINE vec vec_accumulate(vec a, vec b, vec sum) { return (a * b) + sum; }

#define KP_EVEN_OR_ODD(i, odd) (((i) & ~1) + (odd))
KP_INLINE vec vec_load_doubled(const float *from, bool odd) {
  const vec both = vec_load(from);
  return odd ? KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 1)
             : KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 0);
}

#define KP_LANE_OF_FIRST(i, count) ((i) % (count))
KP_INLINE vec vec_all_pairs(const void *from) {
  vec first = {0};
  memcpy(&first, from, 2 * sizeof(float));
  return KP_SHUFFLE(first, first, KP_LANE_OF_FIRST, 2);
}
#endif

#endif
