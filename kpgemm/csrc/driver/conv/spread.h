/* A transposed convolution: a 1 x 1 convolution that has a filter for each tap, and then sums that
 * spread those products over the output. No weight is added and none is multiplied by padding, so
 * it does the layer's own arithmetic, in any precision that a 1 x 1 layer has. */
#ifndef KPGEMM_DRIVER_CONV_SPREAD_H
#define KPGEMM_DRIVER_CONV_SPREAD_H

#include "driver/conv/conv.h"

/* Along each axis, tap t of input i adds to output first + i * stride + t * dilation, if that
 * exists. `first` is not positive. */
typedef struct {
  kp_axis rows, columns;
} kp_spread;

/* `conv` is the 1 x 1 layer, whose filters are in the order (group, row tap, column tap, output
 * channel). Its bias, residual, activation and y belong to the spread image, which is not empty. */
kp_status kp_convolve_transposed(const kp_conv *conv, const kp_spread *spread,
                                 const kp_executor *executor, kp_trace *trace);

/* The largest tile's outputs, and what the layer holds in a buffer and moves from memory. */
typedef struct {
  size_t images, rows, columns;
  double buffer_bytes, bytes_moved;
} kp_spread_plan;

/* For a buffer of this size in place of L2. Reads no data. */
kp_spread_plan kp_plan_spread(const kp_conv *conv, const kp_spread *spread, size_t buffer_bytes);

#endif
