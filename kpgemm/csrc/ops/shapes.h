/* Shapes, and NumPy's rules for broadcasting them. */
#ifndef KPGEMM_OPS_SHAPES_H
#define KPGEMM_OPS_SHAPES_H

#include "base/sizes.h"
#include "ops/op.h"

/* Some axes of a shape or a tensor. */
typedef struct {
  size_t rank;
  const int64_t *dims;
} kp_axes;

static inline kp_axes kp_axes_of(const kp_shape *shape) {
  return (kp_axes){shape->rank, shape->dims};
}
static inline kp_axes kp_tensor_axes(const kp_tensor *tensor) {
  return (kp_axes){tensor->rank, tensor->dims};
}

/* Shapes that broadcast are aligned at their last axes, and missing axes have size 1. */
static inline int64_t kp_from_end(kp_axes shape, size_t back) {
  return back < shape.rank ? shape.dims[shape.rank - 1 - back] : 1;
}

/* False for a negative size, or where the sizes other than 0 multiply past any real tensor. */
static inline bool kp_count_values(kp_axes shape, size_t *count) {
  size_t product = 1;
  bool empty = false;
  for (size_t i = 0; i < shape.rank; i++) {
    int64_t size = shape.dims[i];
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(product, size ? size : 1, &product)) return false;
  }
  *count = empty ? 0 : product;
  return product <= KP_MOST_VALUES;
}

/* For a shape that has been checked. */
static inline size_t kp_values(kp_axes shape) {
  size_t count = 1;
  for (size_t i = 0; i < shape.rank; i++) count *= (size_t)shape.dims[i];
  return count;
}

/* False if two known sizes clash; sizes may be unknown. `result` is neither `a` nor `b`. */
static inline bool kp_broadcast(kp_axes a, kp_axes b, kp_shape *result) {
  result->rank = kp_max(a.rank, b.rank);
  for (size_t back = 0; back < result->rank; back++) {
    const int64_t left = kp_from_end(a, back), right = kp_from_end(b, back);
    int64_t size = left == 1 ? right : left;
    if (left != right && left != 1 && right != 1) {
      if (left >= 0 && right >= 0) return false;
      size = left > right ? left : right; /* an unknown size is 1 or the other */
      if (size < 0) size = KP_UNKNOWN;
    }
    result->dims[result->rank - 1 - back] = size;
  }
  return true;
}

/* The flat position in `source` that broadcasts to position `index` of `result`. */
static inline size_t kp_source_index(kp_axes source, kp_axes result, size_t index) {
  size_t position = 0, stride = 1;
  for (size_t back = 0; back < source.rank; back++) {
    size_t size = (size_t)kp_from_end(result, back);
    if (kp_from_end(source, back) != 1) {
      position += index % size * stride;
      stride *= size;
    }
    index /= size;
  }
  return position;
}

/* x with another size along its last axis. False if it has no axis. */
static inline bool kp_with_last_axis(kp_axes x, size_t size, kp_shape *result) {
  result->rank = x.rank;
  for (size_t i = 0; i < x.rank; i++) result->dims[i] = i + 1 < x.rank ? x.dims[i] : (int64_t)size;
  return x.rank > 0;
}

static inline bool kp_has_shape(const kp_tensor *tensor, kp_axes shape) {
  bool equal = tensor->rank == shape.rank;
  for (size_t i = 0; equal && i < shape.rank; i++) equal = tensor->dims[i] == shape.dims[i];
  return equal;
}

static inline bool kp_is_vector(const kp_tensor *tensor, size_t size) {
  return tensor->rank == 1 && (size_t)tensor->dims[0] == size;
}

#endif
