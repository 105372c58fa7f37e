/* The tensor that a product or a convolution adds to its result, with NumPy's broadcasting. Where
 * the shapes match, the tiles add it. Otherwise the result goes to scratch first. */
#ifndef KPGEMM_OPS_RESIDUAL_H
#define KPGEMM_OPS_RESIDUAL_H

#include "kernels/basic/basic.h"
#include "ops/kind.h"

/* Sets the output's shape, and asks for scratch if the shapes differ. False if they clash. */
static inline bool kp_plan_residual(kp_axes result, const kp_tensor *residual, kp_call *call) {
  kp_shape *output = &call->outputs->shape;
  if (!kp_broadcast(result, kp_tensor_axes(residual), output)) return false;
  size_t size = 0;
  if (kp_count_values(kp_axes_of(output), &size) && size &&
      (kp_values(result) != size || kp_values(kp_tensor_axes(residual)) != size)) {
    call->scratch_bytes = kp_values(result) * sizeof(float);
  }
  return true;
}

/* A residual of rank 0 may be of any rank. */
static inline bool kp_infer_residual(kp_axes result, const kp_tensor *residual, kp_shape *output) {
  return residual->rank && kp_broadcast(result, kp_tensor_axes(residual), output);
}

/* The output = activation(the result in scratch + the residual). */
static inline void kp_add_residual(kp_axes result, const kp_tensor *residual,
                                   kp_nonlinearity activation, const kp_call *call) {
  const kp_axes shape = kp_axes_of(&call->outputs->shape), added = kp_tensor_axes(residual);
  const size_t row = (size_t)kp_from_end(shape, 0), size = kp_values(shape);
  const size_t a_step = kp_from_end(result, 0) != 1, b_step = kp_from_end(added, 0) != 1;
  float *y = call->outputs->data;
  for (size_t start = 0; start < size; start += row) {
    const float *a = (const float *)call->scratch + kp_source_index(result, shape, start);
    const float *b = (const float *)residual->data + kp_source_index(added, shape, start);
    for (size_t i = 0; i < row; i++) y[start + i] = a[i * a_step] + b[i * b_step];
  }
  kp_basic()->activate(activation, y, size);
}

#endif
