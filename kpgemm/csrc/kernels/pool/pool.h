/* Kernels that make one channels-last pixel out of several: for pools, resizing and moments. */
#ifndef KPGEMM_KERNELS_POOL_POOL_H
#define KPGEMM_KERNELS_POOL_POOL_H

#include "kernels/family.h"

/* The pixels of a window that lie in the image. Steps count floats. */
typedef struct {
  const float *x;
  size_t rows, columns, row_step, column_step, channels;
} kp_pool_window;

/* The two inputs around an output, and the second one's share. */
typedef struct {
  size_t before, after;
  float share;
} kp_neighbours;

/* Some pixels of a resized row, which lies between two rows of the input. */
typedef struct {
  const float *above, *below;
  float share_below;
  const kp_neighbours *across; /* for each pixel */
  size_t pixels, channels;
} kp_resized_row;

typedef struct {
  void (*largest)(const kp_pool_window *window, float *y); /* NaN if the window holds one */
  void (*scaled_sum)(const kp_pool_window *window, float scale, float *y);
  void (*blend)(const kp_resized_row *row, float *y);
  void (*pick)(const kp_resized_row *row, float *y); /* the pixel above and before */
  /* y = each channel's mean over one pixel or more, and then each one's sum of squares about it. */
  void (*spread)(const float *x, size_t pixels, size_t channels, float *y);
} kp_pool_kernels;

KP_DECLARE_FAMILY(kp_pool_kernels, kp_pool);

static inline const kp_pool_kernels *kp_best_pool_kernels(void) {
  const kp_machine *machine = kp_this_machine();
  return KP_BEST(machine, kp_pool);
}

#endif
