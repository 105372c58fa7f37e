#include <math.h>

#include "core/format.h"
#include "core/half.h"

/* Rows of k moved across all panels at a time, so that both sides use whole cache lines. */
enum { BAND = 16 };

/* The plain operand seen as (k, n), whichever side it is on. */
typedef struct {
  ptrdiff_t k, n;
} strides;

static strides as_right_operand(kp_layout layout, ptrdiff_t row, ptrdiff_t column) {
  return layout == KP_K4M4 ? (strides){column, row} : (strides){row, column};
}

static inline ptrdiff_t offset(strides by, size_t row, size_t column) {
  return ((ptrdiff_t)row * by.k) + ((ptrdiff_t)column * by.n);
}

static inline float load(kp_precision precision, const void *data, size_t at) {
  if (kp_element_bytes(precision) == sizeof(float)) return ((const float *)data)[at];
  uint16_t half = ((const uint16_t *)data)[at];
  return precision == KP_F16_WEIGHTS ? kp_widen_f16(half) : kp_widen_bf16(half);
}

/* False if a finite value became infinite. */
static inline bool store(kp_precision precision, void *data, size_t at, float value) {
  if (kp_element_bytes(precision) == sizeof(float)) {
    ((float *)data)[at] = value;
    return true;
  }
  ((uint16_t *)data)[at] =
      precision == KP_F16_WEIGHTS ? kp_narrow_f16(value) : kp_narrow_bf16(value);
  return isfinite(load(precision, data, at)) || !isfinite(value);
}

/* Copies between the plain and the packed form, in the direction given. */
static inline bool transfer(kp_format format, bool packing, strides by, const void *from,
                            void *to) {
  bool in_range = true;
  for (size_t band = 0; band < format.k && format.n; band += BAND) {
    size_t band_end = kp_min(band + BAND, format.k);
    for (size_t column = 0, width = 0; column < format.n; column += width) {
      width = kp_panel_width(format.layout, format.n - column);
      for (size_t row = band; row < band_end; row++) {
        for (size_t lane = 0; lane < width; lane++) {
          size_t packed = (column * format.k) + (row * width) + lane;
          ptrdiff_t plain = offset(by, row, column + lane);
          if (packing) {
            in_range &= store(format.precision, to, packed, ((const float *)from)[plain]);
          } else {
            ((float *)to)[plain] = load(format.precision, from, packed);
          }
        }
      }
    }
  }
  return in_range;
}

/* Appends each column's sum of w0 * w1, then the weights' root mean square. That is 0 where
 * squares would leave float32's range, which sends the product to the plain kernel. */
static void append_winograd_terms(kp_format format, float *packed) {
  float *terms = packed + (format.k * format.n);
  double squares = 0;
  for (size_t column = 0, width = 0; column < format.n; column += width) {
    width = kp_panel_width(format.layout, format.n - column);
    const float *panel = packed + (column * format.k);
    double sums[16] = {0};
    for (size_t row = 0; row + KP_WINOGRAD_STEP <= format.k; row += KP_WINOGRAD_STEP) {
      const float *pair = panel + (row * width);
      for (size_t lane = 0; lane < width; lane++) {
        sums[lane] += (double)pair[lane] * pair[width + lane];
      }
    }
    for (size_t i = 0; i < format.k * width; i++) squares += (double)panel[i] * panel[i];
    for (size_t lane = 0; lane < width; lane++) {
      terms[column + lane] = fabs(sums[lane]) < 0x1p127 ? (float)sums[lane] : 0;
    }
  }
  double norm = sqrt(squares / (double)kp_max(format.k * format.n, 1));
  terms[format.n] = norm >= KP_LEAST_NORM && norm <= 1 / KP_LEAST_NORM ? (float)norm : 0;
}

static bool is_usable(const kp_format *format, const float *w) {
  return format->k * format->n == 0 || (w && (uintptr_t)w % sizeof *w == 0);
}

kp_status kp_pack(const kp_format *format, const float *w, ptrdiff_t row_stride,
                  ptrdiff_t column_stride, void *packed, size_t bytes) {
  if (!format) return KP_BAD_ARGUMENT;
  kp_status status = kp_check_packed(&(kp_packed){*format, packed, bytes});
  if (status != KP_OK) return status;
  if (!is_usable(format, w)) return KP_BAD_ARGUMENT;
  if (bytes == 0) return KP_OK;
  strides by = as_right_operand(format->layout, row_stride, column_stride);
  if (!transfer(*format, true, by, w, packed)) return KP_OUT_OF_RANGE;
  if (format->precision == KP_F32_FAST) append_winograd_terms(*format, packed);
  return KP_OK;
}

kp_status kp_unpack(const kp_packed *packed, float *w) {
  kp_status status = kp_check_packed(packed);
  if (status != KP_OK) return status;
  kp_format format = packed->format;
  if (!is_usable(&format, w)) return KP_BAD_ARGUMENT;
  size_t columns = format.layout == KP_K4M4 ? format.k : format.n;
  transfer(format, false, as_right_operand(format.layout, (ptrdiff_t)columns, 1), packed->data, w);
  return KP_OK;
}
