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
  KP_ROTATED = 64,       /* a scheme that rotates does so in blocks of this many features */
};

/* How floats become integers: a column of weights at export, and a row of x at run time. Each gets
 * the smallest scale that keeps it within both limits. */
typedef struct kp_quantization {
  size_t bytes;      /* of a value, and of a scale's mantissa and exponent */
  float peak;        /* the largest magnitude; it leaves room for rounding, in any direction */
  float norm;        /* the largest norm, or 0 if no sum can overflow without that limit */
  int mantissa_bits; /* of a stored scale */
  bool rotates;      /* features are mixed by a Hadamard matrix, which spreads out large ones */
  bool has_sums;     /* the columns' sums are stored, for instructions that want x unsigned */
} kp_quantization;

/* They are defined here so that kernels see their fields as constants. By Cauchy-Schwarz, the
 * product of two int16 vectors of that norm fits an int32. */
static const kp_quantization KP_INT8_SCHEME = {
    .bytes = 1, .peak = 126.999F, .mantissa_bits = 7, .rotates = true, .has_sums = true};
static const kp_quantization KP_INT16_SCHEME = {
    .bytes = 2, .peak = 32766, .norm = 46000, .mantissa_bits = 14};

#endif
