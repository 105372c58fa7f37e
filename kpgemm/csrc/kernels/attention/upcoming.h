/* Prefetching between the groups of a product's rows. */
#ifndef KPGEMM_KERNELS_ATTENTION_UPCOMING_H
#define KPGEMM_KERNELS_ATTENTION_UPCOMING_H

#include "base/sizes.h"
#include "kernels/attention/attention.h"

KP_INLINE void prefetch_some(kp_upcoming *upcoming) {
  const size_t line = KP_CACHE_LINE / sizeof(float);
  KP_UNROLL for (int i = 0; i < KP_UPCOMING_PARTS; i++) {
    kp_rows *part = &upcoming->parts[i];
    for (size_t row = 0; row < upcoming->pace && part->rows; row++) {
      for (size_t at = 0; at < part->columns; at += line) __builtin_prefetch(part->data + at, 0, 2);
      if (--part->rows) part->data += part->stride;
    }
  }
}

#endif
