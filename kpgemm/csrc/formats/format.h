/* The one description of a packed weight, shared by packing, validation and the kernels. */
#ifndef KPGEMM_FORMATS_FORMAT_H
#define KPGEMM_FORMATS_FORMAT_H

#include "base/sizes.h"
#include "base/types.h"
#include "kpgemm.h"

enum { KP_LAYOUTS = KP_KN16 + 1 };

extern const char *const kp_layout_names[KP_LAYOUTS];

/* The steps between the values of a plain operand, seen as (k, n) whichever side it is on. */
typedef struct {
  ptrdiff_t k, n;
} kp_strides;

static inline ptrdiff_t kp_offset(kp_strides by, size_t row, size_t column) {
  return ((ptrdiff_t)row * by.k) + ((ptrdiff_t)column * by.n);
}

/* Kernels that convert x first take k in equal segments, of at most this many features. */
enum { KP_MOST_SEGMENT = 4096 };

/* Where a weight's segments lie. Sizes and places count bytes. */
typedef struct {
  size_t count;          /* one at least */
  size_t depth, columns; /* of each, rounded up */
  size_t column_bytes;   /* a panel starts at its first column times this */
  /* Segment i starts at byte i * stride, and at feature i * feature_stride of the panels there. */
  size_t stride, feature_stride;
  size_t mantissas, exponents, sums; /* where an integer segment's other parts start */
} kp_segments;

/* The count of segments, and their depth in whole steps of 16. */
static inline void kp_cut_depth(const kp_format *format, kp_segments *shape) {
  const size_t k = format->k, count = k > KP_MOST_SEGMENT ? kp_ceil_div(k, KP_MOST_SEGMENT) : 1;
  *shape = (kp_segments){.count = count,
                         .depth = ((count > 1 ? kp_ceil_div(k, count) : k) + 15) / 16 * 16,
                         .columns = (format->n + 15) / 16 * 16};
}

/* How a matrix is stored. The arguments are valid, and k * n is at most KP_MOST_VALUES. */
typedef struct {
  kp_dtype dtype;
  const struct kp_quantization *scheme; /* NULL for floating-point values */
  size_t (*values)(const kp_format *format);
  kp_status (*pack)(const kp_format *format, const float *w, kp_strides by, void *packed);
  void (*unpack)(const kp_format *format, const void *packed, float *w, kp_strides by);
  void (*segments)(const kp_format *format, kp_segments *shape);
} kp_storage;

typedef struct {
  const char *name;
  int version;     /* the format version that introduced it */
  bool any_layout; /* or else kn16 alone */
  const kp_storage *storage;
  unsigned conv_forms; /* a bit for each kp_conv_form that takes it */
  /* The ways to run a product, in order of preference. The last one takes any product. */
  const struct kp_method *const *methods;
} kp_precision_row;

/* Indexed by kp_precision. */
extern const kp_precision_row kp_precisions[];
extern const size_t kp_precision_count;

static inline kp_dtype kp_stored_type(kp_precision precision) {
  return kp_precisions[precision].storage->dtype;
}

/* Integer products give the same bits in any order, and whatever rows go with a row. */
static inline bool kp_sums_exactly(kp_precision precision) {
  return kp_precisions[precision].storage->scheme != NULL;
}

static inline size_t kp_element_bytes(kp_precision precision) {
  return kp_dtype_bytes(kp_stored_type(precision));
}

static inline void kp_find_segments(const kp_format *format, kp_segments *shape) {
  kp_precisions[format->precision].storage->segments(format, shape);
}

/* Checks the format, the length and the pointer; reads no data. */
kp_status kp_check_packed(const kp_packed *packed);

#endif
