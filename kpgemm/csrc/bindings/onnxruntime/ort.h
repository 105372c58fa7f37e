/* The functions of one ONNX Runtime. A process may hold several releases, and an object of one must
 * never reach a function of another. So each op type and kernel carries its own host's table. */
#ifndef KPGEMM_ONNXRUNTIME_ORT_H
#define KPGEMM_ONNXRUNTIME_ORT_H

#include <stdbool.h>

#include "ort_types.h"

enum { KP_ORT_API_VERSION = 17, KP_ORT_NEWER_VERSION = 24, KP_ORT_NEWER_SLOTS = 414 };

typedef struct {
#define SLOT(position, result, name, ...) result (*name)(__VA_ARGS__);
#include "ort_slots.inc"
#undef SLOT
} kp_ort;

#define RETURN_IF_FAILED(call)   \
  do {                           \
    OrtStatus *failure = (call); \
    if (failure) return failure; \
  } while (0)

/* For a call whose failure is an answer, not an error. */
static inline bool succeeded(const kp_ort *ort, OrtStatus *status) {
  if (status) ort->ReleaseStatus(status);
  return !status;
}

#endif
