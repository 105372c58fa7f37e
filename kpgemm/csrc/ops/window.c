#include "ops/window.h"

/* A window's extent is then below 2^40, so no position in an image can overflow. */
enum { MOST_SIZE = 1 << 20 };

size_t kp_take_sizes(const char **text, const char *prefix, size_t least, size_t most,
                     size_t *sizes) {
  size_t count = 0;
  for (; count < most && kp_take_number(text, count ? "x" : prefix, &sizes[count]); count++) {
    if (sizes[count] < least || sizes[count] > MOST_SIZE) return 0;
  }
  return count;
}

bool kp_take_window(const char **text, kp_window *window) {
  static const char *const rules[] = {[KP_SAME_UPPER] = "same-upper",
                                      [KP_SAME_LOWER] = "same-lower"};
  const size_t rank = kp_take_sizes(text, ",size=", 1, KP_MOST_IMAGE_AXES, window->size);
  if (!rank || kp_take_sizes(text, ",strides=", 1, rank, window->strides) != rank ||
      kp_take_sizes(text, ",dilations=", 1, rank, window->dilations) != rank ||
      !kp_take(text, ",padding=")) {
    return false;
  }
  size_t rule = 0;
  window->rank = rank;
  window->rule = kp_take_name(text, rules, KP_GIVEN_PADDING, &rule) ? rule : KP_GIVEN_PADDING;
  return window->rule != KP_GIVEN_PADDING ||
         kp_take_sizes(text, "", 0, 2 * rank, window->padding) == 2 * rank;
}

typedef struct {
  kp_axis axis;
  size_t padded_end;
  bool fits;
} placement;

static placement place(const kp_window *window, size_t index, size_t input) {
  kp_axis axis = {input, 0, window->size[index], window->strides[index], window->dilations[index],
                  0};
  const size_t extent = kp_extent(&axis), stride = axis.stride;
  size_t before = window->padding[index], after = window->padding[window->rank + index];
  if (window->rule != KP_GIVEN_PADDING) {
    axis.output = kp_ceil_div(input, stride);
    const size_t total = kp_max((axis.output * stride) + extent, input + stride) - input - stride;
    before = (total + (window->rule == KP_SAME_LOWER)) / 2;
    after = total - before;
  } else {
    /* If the image is short of the window by less than a stride, ONNX Runtime's pools give one
     * output, and TensorFlow's convolutions give none. Both give none up to two strides short. */
    const size_t padded = before + input + after;
    const bool rounds_up = window->ceil || (window->is_pool && padded < extent);
    const size_t reach = padded + stride + (rounds_up ? stride - 1 : 0);
    if (padded + (2 * stride) <= extent) return (placement){axis, 0, false};
    axis.output = reach < extent ? 0 : kp_div(reach - extent, stride);
    if (window->ceil) axis.output = kp_min(axis.output, kp_ceil_div(before + input, stride));
  }
  axis.first = -(ptrdiff_t)before;
  return (placement){axis, input + after, true};
}

int64_t kp_window_outputs(const kp_window *window, size_t axis, int64_t input) {
  if (input < 0 || (size_t)input > KP_MOST_VALUES) return KP_UNKNOWN;
  const placement placed = place(window, axis, (size_t)input);
  return placed.fits ? (int64_t)placed.axis.output : KP_UNKNOWN;
}

bool kp_check_window(const kp_window *window, const int64_t *dims, kp_error *error) {
  for (size_t i = 0; i < window->rank; i++) {
    if (kp_window_outputs(window, i, dims[i]) < 0) {
      return kp_fail(error, "an image axis of %zu is too short for the window", (size_t)dims[i]);
    }
  }
  return true;
}

void kp_place_window(const kp_window *window, const int64_t *dims, kp_axis *rows, kp_axis *columns,
                     size_t *padded_ends) {
  const size_t last = window->rank - 1;
  const placement one_row = {{1, 1, 1, 1, 1, 0}, 1, true};
  const placement down = last ? place(window, 0, (size_t)dims[0]) : one_row;
  const placement across = place(window, last, (size_t)dims[last]);
  *rows = down.axis;
  *columns = across.axis;
  if (padded_ends) {
    padded_ends[0] = down.padded_end;
    padded_ends[1] = across.padded_end;
  }
}
