/* What AVX2 and AVX-512 share. */
#ifndef KPGEMM_KERNELS_VEC_X86_H
#define KPGEMM_KERNELS_VEC_X86_H

#include <immintrin.h>

#include "kernels/vec.h"

#define KP_EVEN_OR_ODD(i, odd) (((i) & ~1) + (odd))
#define KP_BYTES_OF_GROUP(i, size) (0x03020100 + (0x04040404 * ((i) / (size))))

/* Loads the even or the odd lanes, each twice. From memory that needs no shuffle port. */
KP_INLINE vec vec_load_doubled(const void *from, bool odd) {
  vec both = vec_load(from);
  return odd ? KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 1)
             : KP_SHUFFLE(both, both, KP_EVEN_OR_ODD, 0);
}

KP_INLINE double load_pair(const void *from) {
  double pair;
  memcpy(&pair, from, sizeof pair);
  return pair;
}

#endif
