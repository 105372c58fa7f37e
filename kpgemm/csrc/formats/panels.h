/* Floating-point weights, cut into panels of a few columns. */
#ifndef KPGEMM_FORMATS_PANELS_H
#define KPGEMM_FORMATS_PANELS_H

#include "formats/format.h"

extern const kp_storage kp_float32_panels, kp_float16_panels, kp_bfloat16_panels;

/* Float32 panels, then a term for each column, then the weights' norm. */
extern const kp_storage kp_winograd_panels;

/* f32-fast takes k in threes: one Winograd pair, then one plain term. */
enum { KP_WINOGRAD_STEP = 3 };
/* Between this and its inverse, the weights' norm keeps Winograd's terms within float32. */
#define KP_LEAST_NORM 0x1p-30F

/* Whether packing found an f32-fast weight finite and of a fair size. NULL is a weight in a plan.
 */
static inline bool kp_has_fair_norm(const kp_format *format, const float *w) {
  const float norm = w ? w[(format->k + 1) * format->n] : 1;
  return norm >= KP_LEAST_NORM && norm <= 1 / KP_LEAST_NORM;
}

static inline size_t kp_full_panel(kp_layout layout) { return layout == KP_KN16 ? 16 : 4; }

/* The width of the next panel when `left` > 0 columns remain. It starts at column * k. */
static inline size_t kp_panel_width(kp_layout layout, size_t left) {
  size_t width = kp_full_panel(layout);
  while (width > left) width /= 2;
  return width;
}

#endif
