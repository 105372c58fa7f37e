/* What the tags of convolutions, pools and resizes say about an image's axes, and the shapes that
 * follow. kpgemm/shared/ops/window.py writes them. */
#ifndef KPGEMM_OPS_WINDOW_H
#define KPGEMM_OPS_WINDOW_H

#include "driver/window.h"
#include "ops/kind.h"

enum { KP_MOST_IMAGE_AXES = 2 };

typedef enum { KP_SAME_UPPER, KP_SAME_LOWER, KP_GIVEN_PADDING } kp_padding_rule;

typedef struct {
  size_t rank;
  size_t size[KP_MOST_IMAGE_AXES], strides[KP_MOST_IMAGE_AXES], dilations[KP_MOST_IMAGE_AXES];
  kp_padding_rule rule;
  size_t padding[2 * KP_MOST_IMAGE_AXES]; /* before each axis, then after each */
  bool ceil;                              /* a last window may hang over the padding */
  bool is_pool;                           /* an only window may hang over it too */
} kp_window;

/* `prefix`, then up to `most` numbers joined by x, each from `least` to 2^20. Returns how many it
 * took, or 0 after a fault. */
size_t kp_take_sizes(const char **text, const char *prefix, size_t least, size_t most,
                     size_t *sizes);

/* ",size=...,strides=...,dilations=...,padding=..." */
bool kp_take_window(const char **text, kp_window *window);

/* The outputs along an axis; KP_UNKNOWN if the input is unknown, or too short for the window. */
int64_t kp_window_outputs(const kp_window *window, size_t axis, int64_t input);

/* Whether the window fits an image, whose axes start at `dims`. */
bool kp_check_window(const kp_window *window, const int64_t *dims, kp_error *error);

/* For an image that has been checked. A 1-D image gets one row. `padded_ends`, unless NULL, gets
 * the position just past each of the two axes' padding. */
void kp_place_window(const kp_window *window, const int64_t *dims, kp_axis *rows, kp_axis *columns,
                     size_t *padded_ends);

#endif
