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

/* How a matrix is stored. The arguments are valid, and k * n is at most KP_MOST_VALUES. */
typedef struct {
  kp_dtype dtype;
  size_t (*values)(size_t k, size_t n);
  kp_status (*pack)(const kp_format *format, const float *w, kp_strides by, void *packed);
  void (*unpack)(const kp_format *format, const void *packed, float *w, kp_strides by);
} kp_storage;

typedef struct {
  const char *name;
  int version;     /* the format version that introduced it */
  bool any_layout; /* or else kn16 alone */
  const kp_storage *storage;
  /* The ways to run a product, in order of preference. The last one takes any product. */
  const struct kp_method *const *methods;
} kp_precision_row;

/* Indexed by kp_precision. */
extern const kp_precision_row kp_precisions[];
extern const size_t kp_precision_count;

static inline kp_dtype kp_stored_type(kp_precision precision) {
  return kp_precisions[precision].storage->dtype;
}

static inline size_t kp_element_bytes(kp_precision precision) {
  return kp_dtype_bytes(kp_stored_type(precision));
}

/* Checks the format, the length and the pointer; reads no data. */
kp_status kp_check_packed(const kp_packed *packed);

#endif
