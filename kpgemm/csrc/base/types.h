/* The element types of tensors as every host names them, and the one way to report a fault. */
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
  KP_SINT32,
  KP_SINT64,
  KP_BOOL,
  KP_DTYPES
} kp_dtype;

typedef enum { KP_IN_ONNX, KP_IN_TENSORFLOW, KP_IN_XLA, KP_IN_PYTHON, KP_HOSTS } kp_host;

/* A row for each kp_dtype. The codes are a TensorProto.DataType, a TF_DataType, a PrimitiveType and
 * a buffer's format. NumPy and ONNX's opsets before 13 have no bfloat16, so there it is a uint16.
 */
static const struct kp_type {
  const char *name;
  size_t bytes;
  int codes[KP_HOSTS];
} KP_TYPES[KP_DTYPES] = {
    {"unknown", 1, {0, 0, 0, 0}},      {"float32", 4, {1, 1, 11, 'f'}},
    {"float16", 2, {10, 19, 10, 'e'}}, {"bfloat16", 2, {4, 14, 16, 'H'}},
    {"int8", 1, {3, 6, 2, 'b'}},       {"int16", 2, {5, 5, 3, 'h'}},
    {"int32", 4, {6, 3, 4, 'i'}},      {"int64", 8, {7, 9, 5, 'l'}},
    {"bool", 1, {9, 10, 1, '?'}},
};

static inline size_t kp_dtype_bytes(kp_dtype dtype) { return KP_TYPES[dtype].bytes; }

static inline kp_dtype kp_dtype_in(kp_host host, int code) {
  for (int dtype = KP_FLOAT32; dtype < KP_DTYPES; dtype++) {
    if (KP_TYPES[dtype].codes[host] == code) return (kp_dtype)dtype;
  }
  return KP_OTHER_TYPE;
}

typedef struct {
  char text[256];
} kp_error;

#endif
