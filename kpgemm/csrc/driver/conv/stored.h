/* An integer filter that is stored for one form.
 *
 * Each group has an integer matrix with a row for each channel. So all taps share a channel's
 * factor and sign, and a pixel is staged only once. The columns are, for each strip of filters and
 * then for each term, those filters padded to whole panels. A term is a tap of the direct form, or
 * a point of Winograd's. */
#ifndef KPGEMM_DRIVER_CONV_STORED_H
#define KPGEMM_DRIVER_CONV_STORED_H

#include "driver/conv/block.h"

/* Reads the factors of the block's group into its scratch, and gives work that has them. */
kp_staged_work kp_start_staged(kp_conv_block *block);

/* Some rows and columns of one of the block's images, none in the padding. */
typedef struct {
  size_t first, step, count;
} kp_picked;

typedef struct {
  kp_pixels x; /* from the first that was picked, with the channels of the block's group */
  size_t row_step, column_step;
} kp_picked_pixels;

/* Channels-first pixels are copied to the block's patch. */
kp_picked_pixels kp_pick_pixels(const kp_conv_block *block, size_t image, kp_picked rows,
                                kp_picked columns);

/* Lists outputs of `written`, which may be NULL, and the next block's inputs. They are to arrive
 * while the block multiplies `rows` staged rows by its filters. */
kp_soon *kp_expect_blocks(const kp_conv_block *block, const kp_conv_block *written, size_t rows,
                          kp_soon *soon);

/* The panels of the first term, for a strip of the block's filters. Their scales, and those of the
 * other terms, are read into its scratch. */
kp_panels kp_first_term(const kp_conv_block *block, kp_range filters);

static inline void kp_next_term(kp_panels *w) {
  const size_t width = kp_round_up(w->columns, KP_INTEGER_PANEL);
  w->data += width * w->column_bytes;
  w->scales += width;
  w->sums = (const int32_t *)w->sums + width;
}

#endif
