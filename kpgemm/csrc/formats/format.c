/* The C API's packing: checks the arguments, then calls the precision's own functions. */
#include "formats/format.h"

const char *const kp_layout_names[KP_LAYOUTS] = {"kn4", "k4m4", "kn16"};

kp_status kp_packed_bytes(const kp_format *format, size_t *bytes) {
  if (!format || !bytes || (unsigned)format->layout >= KP_LAYOUTS ||
      (unsigned)format->precision >= kp_precision_count) {
    return KP_BAD_ARGUMENT;
  }
  const kp_precision_row *row = &kp_precisions[format->precision];
  if (!row->any_layout && format->layout != KP_KN16) return KP_BAD_ARGUMENT;
  size_t values = 0;
  if (format->k > KP_MOST_VALUES || format->n > KP_MOST_VALUES ||
      __builtin_mul_overflow(format->k, format->n, &values) || values > KP_MOST_VALUES) {
    return KP_BAD_SIZE;
  }
  values = row->storage->values(format);
  if (values > 2 * KP_MOST_VALUES) return KP_BAD_SIZE;
  *bytes = values * kp_dtype_bytes(row->storage->dtype);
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

static kp_status check_both(const kp_packed *packed, const float *w) {
  const kp_status status = kp_check_packed(packed);
  if (status != KP_OK || packed->format.k * packed->format.n == 0) return status;
  return w && (uintptr_t)w % sizeof *w == 0 ? KP_OK : KP_BAD_ARGUMENT;
}

static kp_strides as_right_operand(kp_layout layout, ptrdiff_t row, ptrdiff_t column) {
  return layout == KP_K4M4 ? (kp_strides){column, row} : (kp_strides){row, column};
}

kp_status kp_pack(const kp_format *format, const float *w, ptrdiff_t row_stride,
                  ptrdiff_t column_stride, void *packed, size_t bytes) {
  if (!format) return KP_BAD_ARGUMENT;
  const kp_status status = check_both(&(kp_packed){*format, packed, bytes}, w);
  if (status != KP_OK || bytes == 0) return status;
  const kp_strides by = as_right_operand(format->layout, row_stride, column_stride);
  return kp_precisions[format->precision].storage->pack(format, w, by, packed);
}

kp_status kp_unpack(const kp_packed *packed, float *w) {
  const kp_status status = check_both(packed, w);
  if (status != KP_OK) return status;
  const kp_format *format = &packed->format;
  const size_t columns = format->layout == KP_K4M4 ? format->k : format->n;
  const kp_strides by = as_right_operand(format->layout, (ptrdiff_t)columns, 1);
  kp_precisions[format->precision].storage->unpack(format, packed->data, w, by);
  return KP_OK;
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
      return "a weight is too large for this precision, or not finite";
    case KP_BAD_ISA:
      return "KPGEMM_ISA must be avx512, avx2, neon or portable, and one that this CPU has";
    case KP_NO_MEMORY:
      return "out of memory";
    case KP_BAD_LENGTH:
      return "a sequence's length or position is negative, or more than the number of steps or "
             "than a cache holds";
  }
  return "unknown status";
}
