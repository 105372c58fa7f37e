/* A transformer's steps that work on one row at a time. kpgemm/shared/ops/ defines each of them. */
#ifndef KPGEMM_KERNELS_ROWWISE_ROWWISE_H
#define KPGEMM_KERNELS_ROWWISE_ROWWISE_H

#include "kernels/family.h"
#include "kpgemm.h"

typedef struct {
  size_t size;
  float epsilon;
  bool centered;
  const float *scale, *bias; /* or NULL */
} kp_normalization;

typedef struct {
  size_t size, rotated;
  bool interleaved;
} kp_rotation;

typedef struct {
  /* `residual` may be NULL. */
  void (*normalize)(const kp_normalization *form, const float *x, const float *residual, float *y);
  /* y = activation(a) * b */
  void (*gate)(kp_activation activation, const float *a, const float *b, size_t size, float *y);
  void (*rotate)(const kp_rotation *form, const float *x, const float *cosines, const float *sines,
                 float *y);
} kp_rowwise_kernels;

KP_DECLARE_FAMILY(kp_rowwise_kernels, kp_rowwise);

#endif
