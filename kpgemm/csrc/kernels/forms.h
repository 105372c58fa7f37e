/* The forms of a convolution, and the sizes of Winograd's tiles. */
#ifndef KPGEMM_KERNELS_FORMS_H
#define KPGEMM_KERNELS_FORMS_H

#include <stddef.h>

/* Winograd's algorithms along one axis, for three taps unless it says otherwise. */
typedef enum {
  KP_ONE_TAP,    /* nothing to transform */
  KP_F2,         /* 2 outputs from 4 multiplications */
  KP_F4,         /* 4 outputs from 6 */
  KP_F2_STRIDED, /* 2 outputs at stride 2 from 5 */
} kp_scheme;

enum { KP_MOST_POINTS = 6 };

/* A scheme reads as many inputs as it has points. */
static inline size_t kp_scheme_points(kp_scheme scheme) {
  return scheme == KP_ONE_TAP ? 1 : scheme == KP_F2 ? 4 : scheme == KP_F4 ? 6 : 5;
}

static inline size_t kp_scheme_outputs(kp_scheme scheme) {
  return scheme == KP_ONE_TAP ? 1 : scheme == KP_F4 ? 4 : 2;
}

/* The inputs between one tile and the next. */
static inline size_t kp_scheme_advance(kp_scheme scheme) {
  return scheme == KP_F2_STRIDED ? 4 : kp_scheme_outputs(scheme);
}

/* The algorithms for a convolution. Winograd's come first. */
typedef enum {
  KP_WINOGRAD_4X4,
  KP_WINOGRAD_2X2,
  KP_WINOGRAD_2X2_STRIDED,
  KP_WINOGRAD_1X4,
  KP_DIRECT,
  KP_DEPTHWISE,
  KP_PRODUCT,
  KP_CONV_FORMS
} kp_conv_form;

static inline kp_scheme kp_column_scheme(kp_conv_form form) {
  if (form == KP_WINOGRAD_2X2_STRIDED) return KP_F2_STRIDED;
  return form == KP_WINOGRAD_2X2 ? KP_F2 : KP_F4;
}

static inline kp_scheme kp_row_scheme(kp_conv_form form) {
  return form == KP_WINOGRAD_1X4 ? KP_ONE_TAP : kp_column_scheme(form);
}

static inline size_t kp_form_points(kp_conv_form form) {
  return kp_scheme_points(kp_row_scheme(form)) * kp_scheme_points(kp_column_scheme(form));
}

#endif
