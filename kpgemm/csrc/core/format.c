#include "core/format.h"

#include <stdint.h>

const char *const kp_layout_names[KP_LAYOUTS] = {"kn4", "k4m4", "kn16"};
const char *const kp_precision_names[KP_PRECISIONS] = {"f32", "f32-fast", "f16-weights",
                                                       "bf16-weights", "bf16"};
const char *const kp_activation_names[KP_ACTIVATIONS] = {"none",    "relu", "gelu", "gelu-tanh",
                                                         "sigmoid", "tanh", "silu"};

kp_status kp_packed_bytes(const kp_format *format, size_t *bytes) {
  if (!format || !bytes || (unsigned)format->layout >= KP_LAYOUTS ||
      (unsigned)format->precision >= KP_PRECISIONS ||
      (format->precision != KP_F32 && format->layout != KP_KN16)) {
    return KP_BAD_ARGUMENT;
  }
  const size_t most = PTRDIFF_MAX / 16;
  size_t values = 0;
  if (format->k > most || format->n > most ||
      __builtin_mul_overflow(format->k, format->n, &values) || values > most) {
    return KP_BAD_SIZE;
  }
  if (format->precision == KP_F32_FAST) values += format->n + 1;
  *bytes = values * kp_element_bytes(format->precision);
  return KP_OK;
}

kp_status kp_check_packed(const kp_packed *packed) {
  if (!packed) return KP_BAD_ARGUMENT;
  size_t bytes = 0;
  kp_status status = kp_packed_bytes(&packed->format, &bytes);
  if (status != KP_OK) return status;
  if (bytes != packed->bytes) return KP_BAD_SIZE;
  bool aligned = (uintptr_t)packed->data % kp_element_bytes(packed->format.precision) == 0;
  return bytes == 0 || (packed->data && aligned) ? KP_OK : KP_BAD_ARGUMENT;
}

const char *kp_status_message(kp_status status) {
  switch (status) {
    case KP_OK:
      return "no error";
    case KP_BAD_ARGUMENT:
      return "a pointer is null or misaligned, a stride is too short, or an option is unknown";
    case KP_BAD_SIZE:
      return "the packed weight's length does not match its shape, or a size is too large";
    case KP_OVERLAP:
      return "the output overlaps an input";
    case KP_OUT_OF_RANGE:
      return "a weight is too large for this precision";
    case KP_BAD_ISA:
      return "KPGEMM_ISA must be avx512, avx2, neon or portable, and one that this CPU has";
    case KP_NO_MEMORY:
      return "out of memory";
  }
  return "unknown status";
}
