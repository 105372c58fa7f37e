/* A convolution as its driver sees it. */
#ifndef KPGEMM_DRIVER_CONV_LAYER_H
#define KPGEMM_DRIVER_CONV_LAYER_H

#include "driver/window.h"
#include "formats/format.h"
#include "kernels/conv/conv.h"
#include "kernels/parts.h"
#include "kpgemm.h"

/* The filters in a strip of a stored form. */
enum { KP_STORED_STRIP = 64 };

/* y = activation(convolution + bias + residual). A 1-D image has one row. */
typedef struct {
  size_t images, channels, filters, groups;
  size_t lanes;         /* of the vectors that its form is chosen for */
  bool is_hypothetical; /* as for the cost model: the form may not depend on this CPU */
  kp_axis rows, columns;
  bool reads_channels_first, writes_channels_first;
  /* The matrix (taps * channels / groups, filters), which suits several forms. Or it is stored for
   * one form alone: see driver/conv/stored.h. */
  kp_packed filter;
  bool has_stored_form;
  kp_conv_form stored_form;
  kp_conv_part x[KP_MOST_PARTS];
  const float *bias, *residual;
  float *y;
  kp_nonlinearity activation;
} kp_conv;

static inline size_t kp_conv_taps(const kp_conv *conv) {
  return conv->rows.size * conv->columns.size;
}

/* The channels that one filter reads. */
static inline size_t kp_conv_depth(const kp_conv *conv) {
  return kp_div(conv->channels, conv->groups);
}

static inline bool kp_holds_floats(const kp_conv *conv) {
  return kp_stored_type(conv->filter.format.precision) == KP_FLOAT32;
}

/* Whether each pixel of x has all its channels side by side. */
static inline bool kp_has_dense_pixels(const kp_conv *conv) {
  return !conv->reads_channels_first && conv->x[0].channels == conv->channels;
}

/* Whether x is already a matrix with a row for each window. */
static inline bool kp_multiplies_in_place(const kp_conv *conv) {
  return kp_has_dense_pixels(conv) && kp_reads_one_input(&conv->rows) &&
         kp_reads_one_input(&conv->columns) && conv->rows.stride == 1 && conv->columns.stride == 1;
}

static inline const kp_conv_kernels *kp_best_conv_kernels(void) {
  const kp_machine *machine = kp_this_machine();
  return KP_BEST(machine, kp_conv);
}

#endif
