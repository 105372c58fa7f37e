/* The algorithms for a convolution, and the choice between them. */
#ifndef KPGEMM_DRIVER_CONV_FORM_H
#define KPGEMM_DRIVER_CONV_FORM_H

#include "driver/conv/layer.h"

struct kp_conv_block;

/* One form of convolution. A precision lists those that it has. */
typedef struct {
  const char *name; /* as the trace prints it */
  bool (*applies)(const kp_conv *conv, kp_conv_form form);
  double (*cost)(const kp_conv *conv, kp_conv_form form); /* in vector multiply-adds, for a group */
  kp_status (*run)(struct kp_conv_block *block);
  kp_status (*run_stored)(struct kp_conv_block *block); /* on a filter that is stored for it */
} kp_conv_method;

extern const kp_conv_method kp_conv_methods[KP_CONV_FORMS];

static inline bool kp_is_winograd(kp_conv_form form) { return form < KP_DIRECT; }

/* The products that a form sums: one for each point, or for each tap. */
static inline size_t kp_form_terms(const kp_conv *conv, kp_conv_form form) {
  return kp_is_winograd(form) ? kp_form_points(form) : kp_conv_taps(conv);
}

/* Winograd's tiles over `outputs` outputs of an axis. With dilation d, a tile's outputs lie d
 * apart, so d tiles interleave. */
static inline size_t kp_tiles_along(kp_scheme scheme, size_t dilation, size_t outputs) {
  if (scheme == KP_ONE_TAP) return outputs;
  const size_t period = kp_scheme_outputs(scheme) * dilation, whole = kp_div(outputs, period);
  return (whole * dilation) + kp_min(outputs - (whole * period), dilation);
}

/* Whether a filter with this window may be stored for the form. */
bool kp_can_store(const kp_conv *conv, kp_conv_form form);

/* The stored form, or the cheapest of the precision's forms. It depends on the shapes and the
 * kernels alone. */
kp_conv_form kp_choose_form(const kp_conv *conv);

/* The multiplications of inputs by weights that the form does. */
double kp_form_multiplications(const kp_conv *conv, kp_conv_form form);

/* The form's time in multiply-adds. This also counts idle lanes, and the transforms of Winograd's
 * forms in float32. */
double kp_form_work(const kp_conv *conv, kp_conv_form form);

#endif
