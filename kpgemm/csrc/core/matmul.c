/* Validates a product from the C API and restates it for the driver. */
#include <stdint.h>

#include "core/format.h"
#include "core/gemm.h"
#include "core/trace.h"

typedef struct {
  const void *start;
  size_t bytes;
} span;

/* Finds the memory of a row-major matrix, and replaces a stride of 0 with the dense one. */
static kp_status locate(const float *data, size_t rows, size_t columns, size_t *stride,
                        span *memory) {
  *memory = (span){data, 0};
  if (*stride == 0) *stride = columns;
  if (*stride < columns) return KP_BAD_ARGUMENT;
  if (rows == 0 || columns == 0) return KP_OK;
  size_t size = 0;
  if (__builtin_mul_overflow(rows, *stride, &size) || size > PTRDIFF_MAX / 16) return KP_BAD_SIZE;
  memory->bytes = (size - *stride + columns) * sizeof *data;
  return data && (uintptr_t)data % sizeof *data == 0 ? KP_OK : KP_BAD_ARGUMENT;
}

static bool overlap(span a, span b) {
  uintptr_t first = (uintptr_t)a.start, second = (uintptr_t)b.start;
  return a.bytes && b.bytes && first < second + b.bytes && second < first + a.bytes;
}

kp_status kp_multiply(const kp_packed *packed, const kp_product *product, kp_precision *ran) {
  kp_status status = kp_check_packed(packed);
  if (status != KP_OK) return status;
  if (!product || (unsigned)product->activation >= KP_ACTIVATIONS ||
      (product->executor && !product->executor->run) ||
      ((uintptr_t)product->bias | (uintptr_t)product->residual) % sizeof(float)) {
    return KP_BAD_ARGUMENT;
  }
  if (!kp_isa()) return KP_BAD_ISA;

  size_t m = product->m, k = packed->format.k, n = packed->format.n;
  bool left = packed->format.layout == KP_K4M4, k_is_last = left == product->x_transposed;
  size_t x_stride = product->x_stride, y_stride = product->y_stride;
  span x, y;
  status = locate(product->x, k_is_last ? m : k, k_is_last ? k : m, &x_stride, &x);
  if (status != KP_OK) return status;
  status = locate(product->y, left ? n : m, left ? m : n, &y_stride, &y);
  if (status != KP_OK || y.bytes == 0) return status;
  span bias = {product->bias, product->bias ? n * sizeof(float) : 0};
  span residual = {product->residual, product->residual ? y.bytes : 0};
  if (overlap(y, x) || overlap(y, (span){packed->data, packed->bytes}) || overlap(y, bias) ||
      overlap(y, residual)) {
    return KP_OVERLAP;
  }

  kp_problem problem = {
      .format = packed->format,
      .w = packed->data,
      .m = m,
      .x = product->x,
      .x_row = k_is_last ? x_stride : 1,
      .x_depth = k_is_last ? 1 : x_stride,
      .y = product->y,
      .y_row = left ? 1 : y_stride,
      .y_column = left ? y_stride : 1,
      .bias = product->bias,
      .residual = product->residual,
      .activation = product->activation,
  };
  if (k == 0) { /* nothing is read, and the pointers may be null, which C cannot add even 0 to */
    static const float nothing;
    problem.w = packed->data ? packed->data : &nothing;
    problem.x = &nothing;
    problem.x_row = 0;
    problem.x_depth = 1;
  }
  return kp_gemm(&problem, product->executor, ran);
}

kp_status kp_matmul(const kp_packed *packed, const kp_product *product) {
  double began = kp_trace_begin();
  kp_precision ran = KP_F32;
  kp_status status = kp_multiply(packed, product, &ran);
  if (status == KP_OK) kp_trace_end(began, "c", &packed->format, product->m, ran);
  return status;
}
