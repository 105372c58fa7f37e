/* An image is one tensor, or several channels-last ones whose channels follow each other. */
#ifndef KPGEMM_KERNELS_PARTS_H
#define KPGEMM_KERNELS_PARTS_H

#include <stddef.h>

enum { KP_MOST_PARTS = 5 };

typedef struct {
  const float *data;
  size_t channels;
} kp_conv_part;

/* Pixels with `depth` channels each. They are neighbours in the first part, if it has that many.
 * Otherwise a kernel joins the parts of each pixel as it reads it. */
typedef struct {
  kp_conv_part parts[KP_MOST_PARTS];
  size_t depth;
} kp_pixels;

#endif
