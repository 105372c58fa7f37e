#include "ops/heads.h"

enum { MOST_SIZE = 1 << 24 };

bool kp_take_size(const char **text, const char *prefix, size_t *size) {
  return kp_take_number(text, prefix, size) && *size >= 1 && *size <= MOST_SIZE;
}

bool kp_take_order(const char **text, const char *prefix, kp_order *order) {
  static const char *const NAMES[KP_ORDERS] = {"blw", "lbw", "bhld"};
  if (!kp_take(text, prefix)) return false;
  for (*order = 0; *order < KP_ORDERS; (*order)++) {
    if (kp_take(text, NAMES[*order])) return true;
  }
  return false;
}

bool kp_take_heads(const char **text, const char *prefix, size_t count, size_t size,
                   kp_heads *heads) {
  *heads = (kp_heads){.step = size, .count = count, .size = size};
  if (!kp_take_order(text, prefix, &heads->order) || !kp_take_number(text, ":", &heads->input)) {
    return false;
  }
  return heads->order == KP_BHLD || (kp_take_number(text, ":", &heads->start) &&
                                     kp_take_size(text, ":", &heads->step) && heads->step >= size);
}

static size_t rank_of(const kp_heads *heads) { return heads->order == KP_BHLD ? 4 : 3; }

bool kp_check_heads(const kp_heads *heads, kp_axes shape, const char *name, kp_error *error) {
  if (shape.rank != rank_of(heads)) {
    return kp_fail(error, "%s has %zu axes, not %zu", name, shape.rank, rank_of(heads));
  }
  const size_t width = (size_t)kp_from_end(shape, 0);
  const bool fits = heads->order == KP_BHLD
                        ? (size_t)shape.dims[1] == heads->count && width == heads->size
                        : heads->start + ((heads->count - 1) * heads->step) + heads->size <= width;
  return fits ||
         kp_fail(error, "%s does not hold %zu heads of size %zu", name, heads->count, heads->size);
}

int64_t kp_heads_batch(const kp_heads *heads, kp_axes shape) {
  return shape.rank == rank_of(heads) ? shape.dims[heads->order == KP_LBW] : KP_UNKNOWN;
}

int64_t kp_heads_length(const kp_heads *heads, kp_axes shape) {
  if (shape.rank != rank_of(heads)) return KP_UNKNOWN;
  return heads->order == KP_LBW ? shape.dims[0] : kp_from_end(shape, 1);
}

kp_head_strides kp_heads_strides(const kp_heads *heads, kp_axes shape) {
  const size_t width = (size_t)kp_from_end(shape, 0);
  const size_t plane = width * (size_t)kp_from_end(shape, 1);
  kp_head_strides strides = {plane, heads->step, width, 1};
  if (heads->order == KP_LBW) strides = (kp_head_strides){width, heads->step, plane, 1};
  if (heads->order == KP_BHLD) strides = (kp_head_strides){plane * heads->count, plane, width, 1};
  if (kp_heads_batch(heads, shape) == 1) strides.batch = 0;
  return strides;
}

kp_head_tensor kp_view_heads(const kp_heads *heads, const kp_tensor *tensor) {
  return (kp_head_tensor){(const float *)tensor->data + heads->start,
                          kp_heads_strides(heads, kp_tensor_axes(tensor))};
}

bool kp_broadcasts_to_heads(kp_axes shape, const int64_t sizes[4]) {
  for (size_t back = 0; back < 4; back++) {
    if (kp_from_end(shape, back) != 1 && kp_from_end(shape, back) != sizes[3 - back]) return false;
  }
  return shape.rank <= 4;
}

kp_head_tensor kp_view_broadcast(const kp_tensor *tensor) {
  size_t strides[4], stride = 1;
  for (size_t back = 0; back < 4; back++) {
    const size_t size = (size_t)kp_from_end(kp_tensor_axes(tensor), back);
    strides[back] = size == 1 ? 0 : stride;
    stride *= size;
  }
  return (kp_head_tensor){tensor->data, {strides[3], strides[2], strides[1], strides[0]}};
}
