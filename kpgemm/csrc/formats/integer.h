/* Integer weights; docs/reference/format.md describes the bytes.
 *
 * k is cut into equal segments, each a matrix with scales of its own, so that no sum can overflow
 * and the error does not grow with k. A segment holds its panels, then the mantissas and then the
 * exponents of its scales (the columns', then the features'), and for int8 the columns' sums. */
#ifndef KPGEMM_FORMATS_INTEGER_H
#define KPGEMM_FORMATS_INTEGER_H

#include "formats/format.h"

extern const kp_storage kp_int8_panels, kp_int16_panels;

enum {
  KP_INTEGER_PANEL = 16, /* columns; a row of a panel is four bytes of each, a cache line in all */
  KP_ROTATED = 64,       /* int8 multiplies each block of this many features by a Hadamard matrix */
  KP_MOST_SEGMENT = 4096, /* features */
};

/* The largest magnitudes. They leave room for rounding, in any direction. */
#define KP_INT8_PEAK 126.999F
#define KP_INT16_PEAK 32766.F
/* The largest norm of an int16 row or column. By Cauchy-Schwarz their product fits an int32. */
#define KP_INT16_NORM 46000.F

typedef struct {
  size_t element;                           /* bytes */
  size_t count;                             /* of segments: one at least */
  size_t depth, columns;                    /* of each, padded with zeros */
  size_t mantissas, exponents, sums, bytes; /* where its parts start, and where it ends */
} kp_segments;

/* An int8 segment may end in a block of 16 or 32. That spreads a large feature over fewer others,
 * whose errors add up along k, so it is kept for where padding would cost the most. */
static inline size_t kp_padded_depth(size_t element, size_t depth) {
  const size_t tail = depth % KP_ROTATED;
  size_t step = KP_ROTATED;
  if (depth <= 1024 && tail <= 32) step = 32;
  if ((depth <= 512 && tail <= 16) || element > 1) step = 16;
  return (depth + step - 1) & ~(step - 1);
}

static inline kp_segments kp_segments_of(size_t element, size_t k, size_t n) {
  const size_t count = k > KP_MOST_SEGMENT ? kp_ceil_div(k, KP_MOST_SEGMENT) : 1;
  const size_t depth = kp_padded_depth(element, count > 1 ? kp_ceil_div(k, count) : k);
  const size_t columns = kp_round_up(n, KP_INTEGER_PANEL);
  const size_t panels = depth * columns * element, scales = (columns + depth) * element;
  const size_t sums = panels + (2 * scales),
               sum_bytes = element == 1 ? columns * sizeof(int32_t) : 0;
  return (kp_segments){
      element, count,           depth, columns,
      panels,  panels + scales, sums,  kp_round_up(sums + sum_bytes, KP_CACHE_LINE)};
}

#endif
