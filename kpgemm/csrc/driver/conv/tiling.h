/* Cuts a convolution into blocks that fit a buffer, by the rule of Eyeriss.
 *
 * A block is n images, e rows and f columns of the output, for m filters whose sums stay in the
 * buffer. It takes c channels and p filters at a step. Of the tilings that fit, the one that moves
 * the fewest bytes from memory wins. */
#ifndef KPGEMM_DRIVER_CONV_TILING_H
#define KPGEMM_DRIVER_CONV_TILING_H

#include "driver/conv/form.h"
#include "driver/product.h"
#include "kernels/staged.h"

/* `total` things in `parts` nearly equal parts, each of whole units but for the very last. */
typedef struct {
  size_t total, unit, parts;
} kp_cut;

static inline size_t kp_cut_units(kp_cut cut) { return kp_ceil_div(cut.total, cut.unit); }

static inline size_t kp_largest_part(kp_cut cut) {
  return kp_min(kp_ceil_div(kp_cut_units(cut), cut.parts) * cut.unit, cut.total);
}

static inline kp_range kp_part(kp_cut cut, size_t index) {
  const size_t units = kp_cut_units(cut);
  return (kp_range){kp_div(units * index, cut.parts) * cut.unit,
                    kp_min(kp_div(units * (index + 1), cut.parts) * cut.unit, cut.total)};
}

/* Moves on to the next cut whose largest part is smaller. False at the finest. */
static inline bool kp_cut_finer(kp_cut *cut) {
  const size_t units = kp_cut_units(*cut), in_part = kp_ceil_div(units, cut->parts);
  if (in_part == 1) return false;
  cut->parts = kp_ceil_div(units, in_part - 1);
  return true;
}

typedef struct {
  kp_conv_form form;
  size_t groups; /* that are cut alike; a depthwise layer is cut as one */
  kp_cut images, rows, columns, filters;
  size_t step_channels, step_filters;
  size_t kernel_channels;  /* the part of a step that a kernel takes at once */
  const kp_method *method; /* whose kernels multiply, for a stored form; or NULL */
} kp_tiling;

static inline const kp_staged_kernels *kp_staged_kernels_of(const kp_tiling *tiling) {
  return tiling->method ? tiling->method->kernels : NULL;
}

static inline size_t kp_pixel_blocks(const kp_tiling *tiling) {
  return tiling->images.parts * tiling->rows.parts * tiling->columns.parts;
}

static inline size_t kp_all_blocks(const kp_tiling *tiling) {
  return kp_pixel_blocks(tiling) * tiling->filters.parts * tiling->groups;
}

/* From eight blocks for each thread, one more hardly shows. */
static inline bool kp_shares_evenly(size_t blocks, size_t threads) {
  return blocks % threads == 0 || blocks >= 8 * threads;
}

/* Gives the smallest tiling if none fits. Reads no data. */
kp_tiling kp_plan_tiling(const kp_conv *conv, kp_conv_form form, size_t buffer_bytes);

/* Cuts the blocks further, until the threads get even shares. No sum changes its order. */
void kp_share_tiling(const kp_conv *conv, size_t threads, kp_tiling *tiling);

/* Whether a step's weights are all that a block needs, so that they stay for the next block.
 * Winograd's forms in float32 transform them again for each. */
bool kp_keeps_weights(const kp_conv *conv, const kp_tiling *tiling);

double kp_tiling_buffer_bytes(const kp_conv *conv, const kp_tiling *tiling);
double kp_tiling_bytes_moved(const kp_conv *conv, const kp_tiling *tiling);

#endif
