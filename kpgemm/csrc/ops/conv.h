/* What Python may ask about a convolution beside running it. */
#ifndef KPGEMM_OPS_CONV_H
#define KPGEMM_OPS_CONV_H

#include "ops/op.h"

/* How one thread runs a layer; driver/conv/tiling.h explains the sizes. */
typedef struct {
  const char *form;
  size_t images, rows, columns, channels, filters, held_filters;
  double buffer_bytes, bytes_moved, multiplications, work;
} kp_conv_plan;

/* For a convolution on an x of this shape, and a buffer of `buffer_bytes`. The form is chosen for
 * vectors of so many `lanes`, or with 0 for this CPU's. */
bool kp_plan_conv(const kp_op *op, const kp_shape *x, size_t buffer_bytes, size_t lanes,
                  kp_conv_plan *plan, kp_error *error);

#endif
