/* What the instruction sets of four lanes share. */
#ifndef KPGEMM_KERNELS_VEC_FOUR_H
#define KPGEMM_KERNELS_VEC_FOUR_H

#define KP_LANES 4
#include "kernels/vec/vec.h"

KP_INLINE vec vec_load_first(const float *from, size_t count) {
  return (vec){count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0,
               count > 3 ? from[3] : 0};
}

KP_INLINE void vec_store_first(float *to, vec value, size_t count) {
  if (count > 0) to[0] = value[0];
  if (count > 1) to[1] = value[1];
  if (count > 2) to[2] = value[2];
}

/* Two values, each over two lanes: no other size spreads over four. */
KP_INLINE vec vec_spread(const float *from, int size) {
  (void)size;
  return (vec){from[0], from[0], from[1], from[1]};
}

#endif
