#include "driver/conv/tiling.h"

#include <math.h>

#include "driver/conv/view.h"

/* A shallower step moves no fewer bytes, and passes over the sums more often. */
enum { STEP_CHANNELS = 32, MOST_STEP_CHANNELS = 256 };
/* A depthwise layer streams best along whole pixels, so its channels are cut only from here up. */
enum { DEPTHWISE_STRIP = 1024 };
/* Enough for dozens of tiles, over which the cost of starting a step is spread. */
enum { SMALL_BLOCK_PIXELS = 224 };
/* The integer direct form stages the rows that two blocks share twice, so no block is flatter. */
enum { LEAST_STAGED_ROWS = 8 };

/* A cache also holds what is on its way in and out, and evicts before it is full. */
static const double BUFFER_SHARE = 0.75;
/* Of that, the most that a stored filter may take and still stay from block to block. */
static const double STAYING_SHARE = 0.65;

/* The largest block of a tiling. */
typedef struct {
  size_t images, rows, columns, filters;
} block_size;

static block_size largest_block(const kp_tiling *tiling) {
  return (block_size){kp_largest_part(tiling->images), kp_largest_part(tiling->rows),
                      kp_largest_part(tiling->columns), kp_largest_part(tiling->filters)};
}

static double weight_bytes(const kp_conv *conv) {
  return (double)conv->filter.bytes /
         ((double)kp_conv_taps(conv) * (double)kp_conv_depth(conv) * (double)conv->filters);
}

static double patch_pixels(const kp_conv *conv, block_size block) {
  return (double)block.images * (double)kp_patch_length(&conv->rows, block.rows) *
         (double)kp_patch_length(&conv->columns, block.columns);
}

static double output_pixels(block_size block) {
  return (double)block.images * (double)block.rows * (double)block.columns;
}

/* Of all the block's tiles. */
static double points_in(const kp_conv *conv, kp_conv_form form, block_size block) {
  return (double)block.images * (double)kp_form_points(form) *
         (double)kp_tiles_along(kp_row_scheme(form), conv->rows.dilation, block.rows) *
         (double)kp_tiles_along(kp_column_scheme(form), conv->columns.dilation, block.columns);
}

/* A stored form holds its staged rows, and the sums of one strip or the outputs. Its weights are
 * counted only if they stay. */
static double staged_bytes_of(const kp_conv *conv, const kp_tiling *tiling, block_size block) {
  const size_t depth = kp_conv_depth(conv);
  const double row = (double)kp_staged_stride(kp_staged_kernels_of(tiling), depth);
  const double strip = (double)kp_min(block.filters, KP_STORED_STRIP) * sizeof(float);
  /* The direct form also prefetches the next block's inputs and outputs. */
  const double held = kp_is_winograd(tiling->form)
                          ? points_in(conv, tiling->form, block) * (row + strip)
                          : (patch_pixels(conv, block) * (row + ((double)depth * sizeof(float)))) +
                                (2 * output_pixels(block) * (double)block.filters * sizeof(float));
  const double weights = (double)(block.filters * depth * kp_conv_taps(conv)) * weight_bytes(conv);
  return held + (kp_keeps_weights(conv, tiling) ? weights : 0);
}

static double buffer_bytes_of(const kp_conv *conv, const kp_tiling *tiling, block_size block) {
  if (tiling->method) return staged_bytes_of(conv, tiling, block);
  const double c = (double)tiling->step_channels, m = (double)block.filters;
  const double p = (double)kp_min(tiling->step_filters, block.filters);
  const double taps = (double)kp_conv_taps(conv);
  double inputs = patch_pixels(conv, block) * (tiling->form == KP_DEPTHWISE ? m : c);
  if (tiling->form == KP_PRODUCT && taps > 1) inputs += output_pixels(block) * taps * c;
  /* Winograd's sums are held at the points, and the inputs too. */
  const double sums = kp_is_winograd(tiling->form) ? points_in(conv, tiling->form, block) * (m + c)
                                                   : output_pixels(block) * m;
  /* A product cuts its weights itself, and they pass through. */
  const bool holds_weights = tiling->form != KP_PRODUCT || taps == 1;
  return ((inputs + p + sums) * sizeof(float)) +
         (holds_weights ? p * c * taps * weight_bytes(conv) : 0);
}

double kp_tiling_buffer_bytes(const kp_conv *conv, const kp_tiling *tiling) {
  return buffer_bytes_of(conv, tiling, largest_block(tiling));
}

/* The inputs that the parts of an axis read between them. Neighbours read their overlap twice. */
static double inputs_read(const kp_axis *axis, size_t parts) {
  const size_t overlap = kp_extent(axis) - kp_min(kp_extent(axis), axis->stride);
  const size_t once = kp_min(kp_patch_length(axis, axis->output), axis->input);
  const double read = (double)once + ((double)(parts - 1) * (double)overlap);
  const double tap_by_tap = (double)axis->output * (double)axis->size;
  return read < tap_by_tap ? read : tap_by_tap;
}

bool kp_keeps_weights(const kp_conv *conv, const kp_tiling *tiling) {
  return (tiling->method || !kp_is_winograd(tiling->form)) &&
         tiling->step_channels == kp_conv_depth(conv) &&
         tiling->step_filters >= kp_largest_part(tiling->filters);
}

double kp_tiling_bytes_moved(const kp_conv *conv, const kp_tiling *tiling) {
  const double input_passes = tiling->form == KP_DEPTHWISE ? 1 : (double)tiling->filters.parts;
  const double inputs = (double)conv->images * (double)conv->channels *
                        inputs_read(&conv->rows, tiling->rows.parts) *
                        inputs_read(&conv->columns, tiling->columns.parts);
  const double outputs = (double)conv->images * (double)conv->filters * (double)conv->rows.output *
                         (double)conv->columns.output;
  const double weight_passes = kp_keeps_weights(conv, tiling) ? 1 : (double)kp_pixel_blocks(tiling);
  const double weights = (double)conv->filter.bytes + ((double)conv->filters * sizeof(float));
  return (((input_passes * inputs) + outputs) * sizeof(float)) + (weight_passes * weights);
}

/* Cuts as little as keeps the buffer within its size. `size` is the field of `block` that belongs
 * to `cut`. Returns false, with the cut at its finest, if even one unit is too much. */
static bool cut_to_fit(const kp_conv *conv, const kp_tiling *tiling, double buffer_bytes,
                       block_size *block, size_t *size, kp_cut *cut) {
  const size_t units = kp_max(kp_cut_units(*cut), 1);
  size_t fitting = 0, too_many = units + 1;
  for (size_t tried = units; fitting + 1 < too_many; tried = (fitting + too_many) / 2) {
    *size = kp_min(tried * cut->unit, cut->total);
    *(buffer_bytes_of(conv, tiling, *block) <= buffer_bytes ? &fitting : &too_many) = tried;
  }
  cut->parts = kp_ceil_div(units, kp_max(fitting, 1));
  *size = kp_largest_part(*cut);
  return fitting > 0;
}

/* Takes as many rows, and then images, as fit beside the tiling's columns and filters. */
static bool fit_rows(const kp_conv *conv, double buffer_bytes, kp_tiling *tiling) {
  tiling->images.parts = conv->images;
  block_size block = largest_block(tiling);
  if (!cut_to_fit(conv, tiling, buffer_bytes, &block, &block.rows, &tiling->rows)) return false;
  if (tiling->rows.parts == 1 && conv->images > 1) {
    cut_to_fit(conv, tiling, buffer_bytes, &block, &block.images, &tiling->images);
  }
  return true;
}

typedef struct {
  const kp_conv *conv;
  double buffer_bytes, fewest_bytes;
  kp_tiling best;
} search;

/* Tries whole rows where one fits, and then narrower blocks until they are taller than wide. Work
 * that is mostly moving memory keeps to the widest, since short runs stream badly. */
static void try_columns(search *found, kp_tiling tiling) {
  const bool streams = tiling.form == KP_DEPTHWISE || found->conv->reads_channels_first ||
                       found->conv->writes_channels_first;
  block_size block = {1, kp_min(tiling.rows.unit, tiling.rows.total), 0,
                      kp_largest_part(tiling.filters)};
  if (!cut_to_fit(found->conv, &tiling, found->buffer_bytes, &block, &block.columns,
                  &tiling.columns)) {
    return;
  }
  do {
    fit_rows(found->conv, found->buffer_bytes, &tiling);
    const double bytes = kp_tiling_bytes_moved(found->conv, &tiling);
    if (bytes < found->fewest_bytes) {
      found->fewest_bytes = bytes;
      found->best = tiling;
    }
  } while (!streams && tiling.rows.parts > 1 &&
           kp_largest_part(tiling.columns) > kp_largest_part(tiling.rows) &&
           kp_cut_finer(&tiling.columns));
}

/* The layer as one block, with the least steps that its form takes. */
static kp_tiling uncut(const kp_conv *conv, kp_conv_form form, const kp_conv_kernels *kernels,
                       size_t buffer_bytes) {
  kp_tiling tiling = {
      .form = form,
      .groups = form == KP_DEPTHWISE ? 1 : conv->groups,
      .images = {conv->images, 1, 1},
      .rows = {conv->rows.output, 1, 1},
      .columns = {conv->columns.output, 1, 1},
      .step_filters = form == KP_DEPTHWISE ? DEPTHWISE_STRIP : kernels->direct_strip};
  /* A small window takes as many channels as keep its weights in L1. A very large one takes so few
   * that they leave room in the buffer for the rest. */
  const size_t channel_bytes = kp_conv_taps(conv) * tiling.step_filters * sizeof(float);
  size_t channels = kp_whole_steps(kp_this_machine()->l1 * 2 / 3 / channel_bytes, STEP_CHANNELS);
  channels =
      kp_min(kp_min(channels, MOST_STEP_CHANNELS), kp_max(buffer_bytes / 4 / channel_bytes, 1));
  if (kp_is_winograd(form)) {
    const kp_scheme down = kp_row_scheme(form);
    const kp_scheme across = kp_column_scheme(form);
    if (down != KP_ONE_TAP) tiling.rows.unit = kp_scheme_outputs(down) * conv->rows.dilation;
    tiling.columns.unit = kp_scheme_outputs(across) * conv->columns.dilation;
    tiling.step_filters = kernels->winograd_strip;
    channels = KP_WINOGRAD_DEPTH;
  }
  if (form == KP_PRODUCT) channels = conv->channels; /* its own driver cuts them */
  tiling.step_channels = tiling.kernel_channels = kp_min(channels, kp_conv_depth(conv));
  tiling.filters = (kp_cut){kp_div(conv->filters, tiling.groups), tiling.step_filters, 1};
  if (form == KP_PRODUCT) tiling.filters.unit = conv->filters;
  return tiling;
}

/* Where the weights stay and no windows overlap, every size of block moves the same bytes. Small
 * ones then leave the cache room for the next block, which is prefetched. */
static void break_tie(const kp_conv *conv, kp_tiling *tiling) {
  if (!kp_keeps_weights(conv, tiling) || kp_conv_taps(conv) > 1 || tiling->form != KP_DIRECT)
    return;
  kp_cut *cuts[] = {&tiling->columns, &tiling->rows, &tiling->images};
  size_t room = SMALL_BLOCK_PIXELS;
  for (size_t i = 0; i < sizeof cuts / sizeof *cuts; i++) {
    cuts[i]->parts = kp_max(cuts[i]->parts, kp_ceil_div(cuts[i]->total, room));
    room = cuts[i]->parts > 1 ? 1 : kp_div(room, cuts[i]->total);
  }
}

/* Staging is too costly to repeat, so a block takes all channels and all filters. */
static kp_tiling plan_stored(const kp_conv *conv, kp_tiling tiling, double buffer_bytes) {
  const double rows = kp_form_multiplications(conv, tiling.form) / (double)conv->filters /
                      (double)(kp_conv_depth(conv) * kp_form_terms(conv, tiling.form));
  tiling.method = kp_choose_method(&(kp_problem){.format = conv->filter.format, .m = (size_t)rows});
  const bool weights_stay =
      (double)conv->filter.bytes / (double)conv->groups <= buffer_bytes * STAYING_SHARE;
  tiling.step_channels = tiling.kernel_channels = kp_conv_depth(conv);
  tiling.filters.unit = KP_STORED_STRIP;
  /* A step of fewer than all the filters tells kp_keeps_weights that they do not stay. */
  tiling.step_filters =
      weights_stay ? tiling.filters.total : kp_min(KP_STORED_STRIP, tiling.filters.total - 1);
  block_size block = {1, kp_min(tiling.rows.unit, tiling.rows.total), 0, tiling.filters.total};
  if (tiling.form == KP_DIRECT && conv->rows.size > 1) {
    block.rows = kp_min(LEAST_STAGED_ROWS, tiling.rows.total);
  }
  cut_to_fit(conv, &tiling, buffer_bytes, &block, &block.columns, &tiling.columns);
  fit_rows(conv, buffer_bytes, &tiling);
  return tiling;
}

kp_tiling kp_plan_tiling(const kp_conv *conv, kp_conv_form form, size_t buffer_bytes) {
  kp_tiling tiling = uncut(conv, form, kp_best_conv_kernels(), buffer_bytes);
  if (conv->has_stored_form) return plan_stored(conv, tiling, BUFFER_SHARE * (double)buffer_bytes);
  search found = {conv, BUFFER_SHARE * (double)buffer_bytes, INFINITY, tiling};
  kp_cut *cuts[] = {&found.best.images, &found.best.rows, &found.best.columns, &found.best.filters};
  for (size_t i = 0; i < sizeof cuts / sizeof *cuts; i++) cuts[i]->parts = kp_cut_units(*cuts[i]);
  do {
    /* More passes over the input only move more, however well the rest is cut. */
    if (kp_tiling_bytes_moved(conv, &tiling) >= found.fewest_bytes) break;
    if (!kp_is_winograd(form)) { /* between the least step and the whole, none moves fewer bytes */
      kp_tiling whole = tiling;
      whole.step_channels = kp_conv_depth(conv);
      whole.step_filters = kp_largest_part(tiling.filters);
      try_columns(&found, whole);
    }
    try_columns(&found, tiling);
  } while (kp_cut_finer(&tiling.filters));
  break_tie(conv, &found.best);
  return found.best;
}
