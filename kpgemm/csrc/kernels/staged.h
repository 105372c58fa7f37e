/* Kernels that first convert a block of x into a form of their own: the integer tiles, and AMX's.
 */
#ifndef KPGEMM_KERNELS_STAGED_H
#define KPGEMM_KERNELS_STAGED_H

#include "formats/integer.h"
#include "kernels/family.h"

/* Some rows of x, over one segment of k. */
typedef struct {
  const kp_format *format;
  const char *w;         /* the whole weight */
  kp_segments segments;  /* for an integer weight; any other uses only `count` and `depth` */
  size_t segment, depth; /* the depth is without padding */
  bool streams;          /* the weight is unlikely to be in L2, and so worth prefetching */
  bool outputs_are_far;  /* the same of y */
  size_t first_column;   /* of those that it is going to meet */
  size_t rows;
  const float *x; /* at the block's corner, with its rows dense in k */
  size_t x_stride;
  char *staged; /* room for the rows, rounded up to a tile, of `staged_stride` bytes each */
  size_t staged_stride;
  float *row_scales;
  void *scratch; /* `scratch_bytes` for each feature of a segment */
} kp_staged_block;

/* y = the block @ some columns of the weight + bias + addend. The pointers are at column 0. */
typedef struct {
  kp_range columns; /* it starts on a multiple of the strip */
  float *y;
  size_t y_stride;
  const float *bias;   /* or NULL */
  const float *addend; /* strided like y, which it may be; or NULL */
  bool relu;
} kp_staged_output;

typedef struct {
  size_t tile_rows, strip;
  size_t x_bytes, scratch_bytes; /* for each feature */
  void (*stage)(const kp_staged_block *block);
  void (*multiply)(const kp_staged_block *block, const kp_staged_output *output);
  void (*activate)(kp_activation activation, float *values, size_t count);
} kp_staged_kernels;

#endif
