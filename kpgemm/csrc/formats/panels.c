#include "formats/panels.h"

#include <math.h>

#include "formats/half.h"

/* Rows of k moved across all panels at a time, so that both sides use whole cache lines. */
enum { BAND = 16 };

static inline float load(kp_dtype dtype, const void *data, size_t at) {
  if (dtype == KP_FLOAT32) return ((const float *)data)[at];
  uint16_t half = ((const uint16_t *)data)[at];
  return dtype == KP_FLOAT16 ? kp_widen_f16(half) : kp_widen_bf16(half);
}

/* False if a finite value became infinite. */
static inline bool store(kp_dtype dtype, void *data, size_t at, float value) {
  if (dtype == KP_FLOAT32) {
    ((float *)data)[at] = value;
    return true;
  }
  ((uint16_t *)data)[at] = dtype == KP_FLOAT16 ? kp_narrow_f16(value) : kp_narrow_bf16(value);
  return isfinite(load(dtype, data, at)) || !isfinite(value);
}

/* Copies between the plain and the packed form, in the direction given. */
static inline bool transfer(kp_format format, bool packing, kp_strides by, const void *from,
                            void *to) {
  const kp_dtype dtype = kp_stored_type(format.precision);
  bool in_range = true;
  for (size_t band = 0; band < format.k && format.n; band += BAND) {
    size_t band_end = kp_min(band + BAND, format.k);
    for (size_t column = 0, width = 0; column < format.n; column += width) {
      width = kp_panel_width(format.layout, format.n - column);
      for (size_t row = band; row < band_end; row++) {
        for (size_t lane = 0; lane < width; lane++) {
          size_t packed = (column * format.k) + (row * width) + lane;
          ptrdiff_t plain = kp_offset(by, row, column + lane);
          if (packing) {
            in_range &= store(dtype, to, packed, ((const float *)from)[plain]);
          } else {
            ((float *)to)[plain] = load(dtype, from, packed);
          }
        }
      }
    }
  }
  return in_range;
}

static size_t values(const kp_format *format) { return format->k * format->n; }

/* Each panel runs on through all the segments. */
static void segments(const kp_format *format, kp_segments *shape) {
  kp_cut_depth(format, shape);
  shape->column_bytes = format->k * kp_element_bytes(format->precision);
  shape->feature_stride = shape->depth;
}

static kp_status pack(const kp_format *format, const float *w, kp_strides by, void *packed) {
  return transfer(*format, true, by, w, packed) ? KP_OK : KP_OUT_OF_RANGE;
}

static void unpack(const kp_format *format, const void *packed, float *w, kp_strides by) {
  transfer(*format, false, by, packed, w);
}

const kp_storage kp_float32_panels = {KP_FLOAT32, NULL, values, pack, unpack, segments};
const kp_storage kp_float16_panels = {KP_FLOAT16, NULL, values, pack, unpack, segments};
const kp_storage kp_bfloat16_panels = {KP_BFLOAT16, NULL, values, pack, unpack, segments};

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

static size_t values_with_terms(const kp_format *format) { return values(format) + format->n + 1; }

static kp_status pack_with_terms(const kp_format *format, const float *w, kp_strides by,
                                 void *packed) {
  const kp_status status = pack(format, w, by, packed);
  append_winograd_terms(*format, packed);
  return status;
}

const kp_storage kp_winograd_panels = {KP_FLOAT32,      NULL,   values_with_terms,
                                       pack_with_terms, unpack, segments};
