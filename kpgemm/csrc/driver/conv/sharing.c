/* Cuts a tiling's blocks further, so that every thread gets some and the busiest finishes early. */
#include <math.h>

#include "driver/conv/tiling.h"
#include "driver/conv/view.h"

/* What a block pays beside its products, as measured on Ice Lake. Reading and staging an input
 * takes as long as multiplying it by this many filters, so cutting the filters repeats that. */
static const double STAGING_FILTERS = 120;
/* Reading a weight takes as long as using it for this many pixels or tiles, and cutting the image
 * repeats that. It partly overlaps with the arithmetic. */
static const double STREAMING_ROWS = 20;
/* The same two for Winograd's forms in float32, which transform inputs and weights in each block.
 */
static const double TRANSFORMING_FILTERS = 20, TRANSFORMING_TILES = 12;
/* Whole rows and whole pixels stream best, and leave a thread the data that it has just written. */
static const double SHORT_RUN_COST = 1.05;

/* For the largest block, in multiply-adds for each channel and each tap or point. */
static double block_work(const kp_conv *conv, const kp_tiling *tiling) {
  const size_t rows = kp_largest_part(tiling->rows), columns = kp_largest_part(tiling->columns);
  const double images = (double)kp_largest_part(tiling->images);
  const double filters = (double)kp_largest_part(tiling->filters);
  const kp_conv_form form = tiling->form;
  double products = images * (double)rows * (double)columns;
  double staged = images * (double)kp_patch_length(&conv->rows, rows) *
                  (double)kp_patch_length(&conv->columns, columns) / (double)kp_conv_taps(conv);
  if (form == KP_DEPTHWISE) return (products + staged) * filters;
  if (kp_is_winograd(form)) {
    products = staged =
        images * (double)kp_tiles_along(kp_row_scheme(form), conv->rows.dilation, rows) *
        (double)kp_tiles_along(kp_column_scheme(form), conv->columns.dilation, columns);
    if (!conv->has_stored_form)
      return ((products + TRANSFORMING_TILES) * filters) + (TRANSFORMING_FILTERS * staged);
  }
  const double streamed = sqrt((products * products) + (STREAMING_ROWS * STREAMING_ROWS));
  return (streamed * filters) + (STAGING_FILTERS * staged);
}

static double block_time(const kp_conv *conv, const kp_tiling *tiling) {
  const bool cuts_rows = tiling->columns.parts > 1 && tiling->rows.total > 1;
  return block_work(conv, tiling) * (cuts_rows ? SHORT_RUN_COST : 1) *
         (tiling->filters.parts > 1 ? SHORT_RUN_COST : 1);
}

typedef struct {
  const kp_conv *conv;
  size_t threads, most_blocks;
  kp_tiling best;
  size_t busy_threads; /* in the best tiling, as is the time */
  double time;
} search;

/* Gives the rows, or a signal's one row, as many parts as `most_blocks` allows. */
static void try_rows(search *found, kp_tiling tiling) {
  kp_cut *cut = tiling.rows.total > 1 ? &tiling.rows : &tiling.columns;
  const size_t others = kp_div(kp_all_blocks(&tiling), cut->parts);
  cut->parts = kp_min(kp_div(found->most_blocks, others), kp_cut_units(*cut));
  /* On a large pool, finding work for the last few threads often only slows the busiest. */
  const size_t blocks = others * cut->parts;
  const size_t busy_threads = kp_min(blocks, found->threads - (found->threads / 8));
  if (busy_threads < found->busy_threads) return;
  const double time =
      (double)kp_ceil_div(blocks, found->threads) * block_time(found->conv, &tiling);
  if (busy_threads > found->busy_threads || time < found->time) {
    found->best = tiling;
    found->busy_threads = busy_threads;
    found->time = time;
  }
}

static bool cut_within(const search *found, kp_tiling *tiling, kp_cut *cut) {
  return kp_cut_finer(cut) && kp_all_blocks(tiling) <= found->most_blocks;
}

static void try_columns(search *found, kp_tiling tiling) {
  do try_rows(found, tiling);
  while (tiling.rows.total > 1 && cut_within(found, &tiling, &tiling.columns));
}

static void try_images(search *found, kp_tiling tiling) {
  do try_columns(found, tiling);
  while (cut_within(found, &tiling, &tiling.images));
}

static void try_filters(search *found, kp_tiling tiling) {
  do try_images(found, tiling);
  while (cut_within(found, &tiling, &tiling.filters));
}

void kp_share_tiling(const kp_conv *conv, size_t threads, kp_tiling *tiling) {
  const size_t blocks = kp_all_blocks(tiling);
  if (kp_shares_evenly(blocks, threads)) return;
  search found = {conv, threads, kp_round_up(blocks, threads), .best = *tiling};
  try_filters(&found, *tiling);
  /* One more block for each thread often divides the layer more evenly. */
  found.most_blocks += threads;
  try_filters(&found, *tiling);
  *tiling = found.best;
}
