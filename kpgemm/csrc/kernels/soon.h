/* Memory that a driver will need soon. The integer tiles prefetch it evenly while they multiply. */
#ifndef KPGEMM_KERNELS_SOON_H
#define KPGEMM_KERNELS_SOON_H

#include "base/sizes.h"

/* Addresses are integers, since prefetching may run past an array. */
typedef struct {
  uintptr_t at, end;
} kp_span;

enum { KP_MOST_SPANS = 48 };

/* Start with `count` and `bytes` at 0. */
typedef struct {
  size_t count, bytes, next;
  float pace; /* bytes for each multiply-add */
  kp_span spans[KP_MOST_SPANS];
} kp_soon;

/* Adds `rows` runs of `length` floats, as far as there is room. `first` may be NULL. */
static inline void kp_expect(kp_soon *soon, const float *first, size_t rows, size_t stride,
                             size_t length) {
  const size_t joined = stride == length ? rows : 1, bytes = joined * length * sizeof *first;
  for (size_t row = 0; first && row < rows && soon->count < KP_MOST_SPANS; row += joined) {
    const uintptr_t at = (uintptr_t)(first + (row * stride));
    soon->spans[soon->count++] = (kp_span){at, at + bytes};
    soon->bytes += bytes;
  }
}

/* Spreads the list over the coming work. Gives NULL if it is empty. */
static inline kp_soon *kp_spread_over(kp_soon *soon, double multiply_adds) {
  soon->next = 0;
  soon->pace = (float)((double)soon->bytes / multiply_adds);
  return soon->count ? soon : NULL;
}

/* Takes the next `bytes`, which may overshoot a span's end. Gives where they start, or 0. */
static inline uintptr_t kp_take_soon(kp_soon *soon, size_t bytes) {
  if (!soon || soon->next == soon->count) return 0;
  kp_span *span = &soon->spans[soon->next];
  span->at += bytes;
  soon->next += span->at >= span->end;
  return span->at - bytes;
}

#endif
