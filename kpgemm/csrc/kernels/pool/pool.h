/* Kernels that make one channels-last pixel out of several: for pools, and for resizing. */
#ifndef KPGEMM_KERNELS_POOL_POOL_H
#define KPGEMM_KERNELS_POOL_POOL_H

#include "kernels/family.h"

/* The pixels of a window that lie in the image. Steps count floats. */
typedef struct {
  const float *x;
  size_t rows, columns, row_step, column_step, channels;
} kp_pool_window;

/* The four pixels around a point, and their shares. */
typedef struct {
  const float *x[4];
  float shares[4];
  size_t channels;
} kp_blend;

typedef struct {
  void (*largest)(const kp_pool_window *window, float *y); /* NaN if the window holds one */
  void (*scaled_sum)(const kp_pool_window *window, float scale, float *y);
  void (*blend)(const kp_blend *blend, float *y);
} kp_pool_kernels;

KP_DECLARE_FAMILY(kp_pool_kernels, kp_pool);

static inline const kp_pool_kernels *kp_best_pool_kernels(void) {
  const kp_machine *machine = kp_this_machine();
  return KP_BEST(machine, kp_pool);
}

#endif
