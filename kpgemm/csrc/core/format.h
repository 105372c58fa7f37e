/* The one description of a packed weight, shared by packing, validation and the kernels. */
#ifndef KPGEMM_CORE_FORMAT_H
#define KPGEMM_CORE_FORMAT_H

#include <stdint.h>

#include "kpgemm.h"

enum { KP_LAYOUTS = KP_KN16 + 1, KP_PRECISIONS = KP_BF16 + 1, KP_ACTIVATIONS = KP_SILU + 1 };

/* f32-fast takes k in threes: one Winograd pair, then one plain term. */
enum { KP_WINOGRAD_STEP = 3 };
/* Between this and its inverse, the weights' norm keeps Winograd's terms within float32. */
#define KP_LEAST_NORM 0x1p-30F

extern const char *const kp_layout_names[KP_LAYOUTS];
extern const char *const kp_precision_names[KP_PRECISIONS];
extern const char *const kp_activation_names[KP_ACTIVATIONS];

static inline size_t kp_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t kp_max(size_t a, size_t b) { return a > b ? a : b; }
/* Before Ice Lake, Intel's 64-bit division takes 90 cycles, and a small product has a dozen. */
static inline size_t kp_div(size_t a, size_t b) {
  return (a | b) <= UINT32_MAX ? (uint32_t)a / (uint32_t)b : a / b;
}
static inline size_t kp_ceil_div(size_t a, size_t b) { return kp_div(a + b - 1, b); }
static inline size_t kp_round_up(size_t a, size_t b) { return kp_ceil_div(a, b) * b; }

static inline size_t kp_full_panel(kp_layout layout) { return layout == KP_KN16 ? 16 : 4; }

/* The width of the next panel when `left` > 0 columns remain. It starts at column * k. */
static inline size_t kp_panel_width(kp_layout layout, size_t left) {
  size_t width = kp_full_panel(layout);
  while (width > left) width /= 2;
  return width;
}

static inline size_t kp_element_bytes(kp_precision precision) {
  return precision == KP_F32 || precision == KP_F32_FAST ? 4 : 2;
}

/* Checks the format, the length and the pointer; reads no data. */
kp_status kp_check_packed(const kp_packed *packed);

#endif
