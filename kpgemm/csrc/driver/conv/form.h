/* The algorithms for a convolution, and the choice between them. */
#ifndef KPGEMM_DRIVER_CONV_FORM_H
#define KPGEMM_DRIVER_CONV_FORM_H

#include "driver/conv/layer.h"

/* As the trace prints them. */
extern const char *const kp_conv_form_names[KP_CONV_FORMS];

static inline bool kp_is_winograd(kp_conv_form form) { return form < KP_DIRECT; }

/* Winograd's tiles over `outputs` outputs of an axis. With dilation d, a tile's outputs lie d
 * apart, so d tiles interleave. */
static inline size_t kp_tiles_along(kp_scheme scheme, size_t dilation, size_t outputs) {
  if (scheme == KP_ONE_TAP) return outputs;
  const size_t period = kp_scheme_outputs(scheme) * dilation, whole = kp_div(outputs, period);
  return (whole * dilation) + kp_min(outputs - (whole * period), dilation);
}

bool kp_form_applies(const kp_conv *conv, kp_conv_form form);

/* The form that is expected to be fastest. It depends on the shapes and the kernels alone. */
kp_conv_form kp_choose_form(const kp_conv *conv);

/* The multiplications of inputs by weights that the form does. */
double kp_form_multiplications(const kp_conv *conv, kp_conv_form form);

/* The form's time in multiply-adds. This also counts idle lanes and Winograd's transforms. */
double kp_form_work(const kp_conv *conv, kp_conv_form form);

#endif
