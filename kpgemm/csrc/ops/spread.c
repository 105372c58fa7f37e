#include "ops/spread.h"

enum { FIRST_VERSION = 4 };

bool kp_take_spread(const char **text, int version, kp_window *window, size_t *filters,
                    kp_spread_tag *spread) {
  if (!kp_take_word(text, ",transposed")) return true;
  const size_t rank = window->rank;
  spread->window = *window;
  *window = (kp_window){rank, {1, 1}, {1, 1}, {1, 1}, .rule = KP_GIVEN_PADDING};
  return version >= FIRST_VERSION && spread->window.rule == KP_GIVEN_PADDING &&
         kp_take_sizes(text, ",output-padding=", 0, rank, spread->output_padding) == rank &&
         !__builtin_mul_overflow(*filters, kp_spread_taps(spread), filters);
}

size_t kp_spread_taps(const kp_spread_tag *spread) {
  size_t taps = 1;
  for (size_t i = 0; i < spread->window.rank; i++) taps *= spread->window.size[i];
  return taps;
}

int64_t kp_spread_outputs(const kp_spread_tag *spread, size_t axis, int64_t input) {
  const kp_window *window = &spread->window;
  const size_t stride = window->strides[axis];
  if (input < 0 || (size_t)input > KP_MOST_VALUES / stride) return KP_UNKNOWN;
  const size_t extent = ((window->size[axis] - 1) * window->dilations[axis]) + 1;
  const size_t whole = ((size_t)input * stride) + extent + spread->output_padding[axis];
  const size_t cut = stride + window->padding[axis] + window->padding[window->rank + axis];
  return whole < cut ? KP_UNKNOWN : (int64_t)(whole - cut);
}

bool kp_check_spread(const kp_spread_tag *spread, const int64_t *dims, kp_error *error) {
  for (size_t i = 0; i < spread->window.rank; i++) {
    if (kp_spread_outputs(spread, i, dims[i]) < 0) {
      return kp_fail(error, "an image axis of %zu is too short or too long for the window",
                     (size_t)dims[i]);
    }
  }
  return true;
}

static kp_axis place(const kp_spread_tag *spread, size_t axis, int64_t input) {
  const kp_window *window = &spread->window;
  return (kp_axis){.input = (size_t)input,
                   .output = (size_t)kp_spread_outputs(spread, axis, input),
                   .size = window->size[axis],
                   .stride = window->strides[axis],
                   .dilation = window->dilations[axis],
                   .first = -(ptrdiff_t)window->padding[axis]};
}

kp_spread kp_place_spread(const kp_spread_tag *spread, const int64_t *dims) {
  const size_t last = spread->window.rank - 1;
  const kp_axis one_row = {1, 1, 1, 1, 1, 0};
  return (kp_spread){last ? place(spread, 0, dims[0]) : one_row, place(spread, last, dims[last])};
}
