/* A product's parsed tag. ONNX Runtime's older op types are named after some of its fields. */
#ifndef KPGEMM_OPS_MATMUL_H
#define KPGEMM_OPS_MATMUL_H

#include "kernels/output.h"
#include "ops/op.h"

typedef struct {
  kp_format format;
  kp_nonlinearity activation;
  kp_shape stack;
  size_t matrix_bytes, weight_values;
  bool transposed, has_bias, has_residual;
  bool takes_sizes; /* version 2: k, n and the stack come from a last input, (0, *stack, k, n) */
} kp_matmul_op;

#endif
