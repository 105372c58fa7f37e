/* KPGEMM: float32 matrix products with one operand packed ahead of time.
 * Every function is thread-safe. Strides count elements, and matrices are row-major. */
#ifndef KPGEMM_H
#define KPGEMM_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define KP_API __attribute__((visibility("default")))

typedef enum {
  KP_OK = 0,
  KP_BAD_ARGUMENT = 1, /* a null or misaligned pointer, a short stride, an unknown enum value */
  KP_BAD_SIZE = 2,     /* the packed bytes do not match the shape, or a size overflows */
  KP_OVERLAP = 3,      /* the output overlaps an input */
  KP_OUT_OF_RANGE = 4, /* the precision cannot hold a weight */
  KP_BAD_ISA = 5,      /* KPGEMM_ISA is unknown, or this CPU lacks it */
  KP_NO_MEMORY = 6,
  KP_BAD_LENGTH = 7, /* only from a recurrent layer or a decoder's attention in a model */
} kp_status;

typedef enum {
  KP_KN4 = 0,  /* right operand (k, n), panels of 4 columns */
  KP_K4M4 = 1, /* left operand (n, k): kn4 of its transpose */
  KP_KN16 = 2, /* right operand (k, n), panels of 16 columns */
} kp_layout;

/* All but KP_F32 are lossy, and need KP_KN16. */
typedef enum {
  KP_F32 = 0,
  KP_F32_FAST = 1,
  KP_F16_WEIGHTS = 2,
  KP_BF16_WEIGHTS = 3,
  KP_BF16 = 4,
  KP_INT8 = 5,
  KP_INT16 = 6,
} kp_precision;

typedef enum {
  KP_NO_ACTIVATION = 0,
  KP_RELU = 1,
  KP_GELU = 2,
  KP_GELU_TANH = 3,
  KP_SIGMOID = 4,
  KP_TANH = 5,
  KP_SILU = 6,
} kp_activation;

typedef struct {
  kp_layout layout;
  kp_precision precision;
  size_t k; /* the dimension that the product sums over */
  size_t n; /* output features: a right operand's columns, a left operand's rows */
} kp_format;

typedef struct {
  kp_format format;
  const void *data; /* read in place; aligned to its element, and fastest at 64 bytes */
  size_t bytes;
} kp_packed;

typedef void (*kp_task)(void *arg, size_t index);

/* The caller's threads. `run` calls task(arg, i) once for each i below `count`, on any threads and
 * in any order, and returns when all have finished. Tasks write disjoint tiles and never split k,
 * so results do not depend on the thread count. */
typedef struct {
  void (*run)(void *host, size_t count, kp_task task, void *arg);
  void *host;
  size_t threads;
} kp_executor;

/* y = activation(product + bias + residual), where the product is
 *   x (m, k) @ w (k, n) -> y (m, n)   for a right operand,
 *   w (n, k) @ x (k, m) -> y (n, m)   for a left one.
 * Fields left zero take their defaults. */
typedef struct {
  size_t m;
  const float *x;
  size_t x_stride;   /* between rows as stored; 0: dense */
  bool x_transposed; /* x is stored with its two axes swapped */
  float *y;
  size_t y_stride;       /* 0: dense */
  const float *bias;     /* n values, one for each output feature, or NULL */
  const float *residual; /* shaped and strided like y, or NULL */
  kp_activation activation;
  const kp_executor *executor; /* NULL: the calling thread */
} kp_product;

/* The size of a packed weight. */
KP_API kp_status kp_packed_bytes(const kp_format *format, size_t *bytes);

/* Packs the operand whose element (row, column) is w[row * row_stride + column * column_stride]. */
KP_API kp_status kp_pack(const kp_format *format, const float *w, ptrdiff_t row_stride,
                         ptrdiff_t column_stride, void *packed, size_t bytes);

/* Writes the operand, dense, to the k * n floats at `w`. */
KP_API kp_status kp_unpack(const kp_packed *packed, float *w);

KP_API kp_status kp_matmul(const kp_packed *packed, const kp_product *product);

/* "avx512", "avx2", "neon" or "portable"; NULL if KPGEMM_ISA cannot be met. */
KP_API const char *kp_isa(void);

KP_API const char *kp_status_message(kp_status status);

#ifdef __cplusplus
}
#endif

#endif
