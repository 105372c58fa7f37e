/* The functions of the ONNX Runtime that loaded us. */
#ifndef KPGEMM_ONNXRUNTIME_ORT_H
#define KPGEMM_ONNXRUNTIME_ORT_H

#include <stdbool.h>

#include "ort_types.h"

enum { KP_ORT_API_VERSION = 17, KP_ORT_NEWER_VERSION = 24, KP_ORT_NEWER_SLOTS = 414 };

typedef struct {
#define SLOT(position, result, name, ...) result (*name)(__VA_ARGS__);
#include "ort_slots.inc"
#undef SLOT
} kp_ort_functions;

extern kp_ort_functions ort;

#define RETURN_IF_FAILED(call)   \
  do {                           \
    OrtStatus *failure = (call); \
    if (failure) return failure; \
  } while (0)

/* For a call whose failure is an answer, not an error. */
static inline bool succeeded(OrtStatus *status) {
  if (status) ort.ReleaseStatus(status);
  return !status;
}

#endif
