/* The driver: cuts a product into tasks, cache blocks and tiles. */
#ifndef KPGEMM_CORE_GEMM_H
#define KPGEMM_CORE_GEMM_H

#include "kpgemm.h"

/* y (m, n) = x (m, k) @ w (k, n). A left operand's product is this one transposed, which the
 * strides express. One stride of x and one of y is always 1. */
typedef struct {
  kp_format format;
  const void *w;
  size_t m;
  const float *x;
  size_t x_row, x_depth;
  float *y;
  size_t y_row, y_column;
  const float *bias, *residual;
  kp_activation activation;
} kp_problem;

/* kp_matmul without the trace line. `ran` is set to the arithmetic used, if there was any. */
kp_status kp_multiply(const kp_packed *packed, const kp_product *product, kp_precision *ran);

/* The problem is valid, and m and n are not 0. */
kp_status kp_gemm(const kp_problem *problem, const kp_executor *executor, kp_precision *ran);

/* Whether a product is large enough to be shared, for hosts that pay to count their threads. */
bool kp_worth_threads(const kp_format *format, size_t m);

void kp_activate(kp_activation activation, float *values, size_t count);

#endif
