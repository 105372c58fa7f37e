/* The element types of tensors, and the one way to report a fault. */
#ifndef KPGEMM_BASE_TYPES_H
#define KPGEMM_BASE_TYPES_H

#include <stddef.h>

typedef enum {
  KP_OTHER_TYPE,
  KP_FLOAT32,
  KP_FLOAT16,
  KP_BFLOAT16,
  KP_SINT8,
  KP_SINT16,
  KP_BOOL,
  KP_DTYPES
} kp_dtype;

static inline size_t kp_dtype_bytes(kp_dtype dtype) {
  static const unsigned char bytes[KP_DTYPES] = {1, 4, 2, 2, 1, 2, 1};
  return bytes[dtype];
}

typedef struct {
  char text[256];
} kp_error;

#endif
