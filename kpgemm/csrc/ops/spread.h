/* What the tag of a transposed convolution says about an image's axes, and the shapes that follow.
 * kpgemm/shared/ops/spread.py writes it. */
#ifndef KPGEMM_OPS_SPREAD_H
#define KPGEMM_OPS_SPREAD_H

#include "driver/conv/spread.h"
#include "ops/window.h"

typedef struct {
  kp_window window; /* whose padding is cut off the output. Its rank is 0 in an ordinary layer */
  size_t output_padding[KP_MOST_IMAGE_AXES];
} kp_spread_tag;

/* ",transposed,output-padding=...", if that follows. The tag's window then moves to `spread`, and
 * `window` and `filters` become those of the 1 x 1 layer. False if the tag is damaged. */
bool kp_take_spread(const char **text, int version, kp_window *window, size_t *filters,
                    kp_spread_tag *spread);

/* 1 for an ordinary layer. */
size_t kp_spread_taps(const kp_spread_tag *spread);

/* The outputs along an axis; KP_UNKNOWN if the input is unknown, too short, or far too long. */
int64_t kp_spread_outputs(const kp_spread_tag *spread, size_t axis, int64_t input);

/* Whether an image, whose axes start at `dims`, has an output. */
bool kp_check_spread(const kp_spread_tag *spread, const int64_t *dims, kp_error *error);

/* For an image that has been checked. A 1-D image gets one row. */
kp_spread kp_place_spread(const kp_spread_tag *spread, const int64_t *dims);

#endif
