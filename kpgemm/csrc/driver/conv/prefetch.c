/* Lists the memory that the next step needs, so that it arrives while this one multiplies. */
#include "driver/conv/block.h"

typedef struct {
  size_t count, step; /* in floats */
} repeat;

/* Adds rows x columns runs of `length` floats each, as far as the list has room. */
static void add_runs(kp_prefetch_list *list, uintptr_t corner, repeat rows, repeat columns,
                     size_t length) {
  if (columns.step == length) {
    length *= columns.count;
    columns.count = 1;
  }
  const size_t pieces = kp_ceil_div(length, KP_PREFETCH_PIECE);
  const size_t piece_bytes = KP_PREFETCH_PIECE * sizeof(float);
  uintptr_t *to = list->pieces + list->count;
  const size_t fitting =
      kp_min(rows.count, kp_div(KP_MOST_PREFETCHES - list->count, columns.count * pieces));
  for (size_t i = 0; i < fitting; i++, corner += rows.step * sizeof(float)) {
    for (size_t j = 0; j < columns.count; j++) {
      uintptr_t piece = corner + (j * columns.step * sizeof(float));
      for (const uintptr_t *end = to + pieces; to != end; piece += piece_bytes) *to++ = piece;
    }
  }
  list->count = (size_t)(to - list->pieces);
}

/* The inputs along an axis that the windows touch, `step` floats apart. Moves `corner` to them. */
static repeat inputs_touched(const kp_axis *axis, size_t step, const float **corner) {
  const size_t apart = axis->size == 1 ? axis->stride : 1;
  const size_t span =
      axis->size == 1 ? axis->output : ((axis->output - 1) * axis->stride) + kp_extent(axis);
  const kp_range inside = kp_steps_inside(axis->first, apart, span, axis->input);
  if (kp_length(inside)) *corner += ((size_t)axis->first + (inside.begin * apart)) * step;
  return (repeat){kp_length(inside), apart * step};
}

/* One of several shares of the rows. A block of several images has every row of each. */
static void add_inputs(kp_prefetch_list *list, kp_view x, size_t share, size_t shares) {
  repeat rows = inputs_touched(&x.rows, x.steps.row, &x.x);
  const repeat columns = inputs_touched(&x.columns, x.steps.column, &x.x);
  const bool is_planar = x.steps.channel != 1;
  const kp_range own = kp_share_of(rows.count * (is_planar ? 1 : x.images), shares, share);
  if (kp_length(own) == 0 || columns.count == 0) return;
  const uintptr_t corner = (uintptr_t)x.x + (own.begin * rows.step * sizeof(float));
  rows.count = kp_length(own);
  if (is_planar) {
    add_runs(list, corner, rows, (repeat){x.channels, x.steps.channel},
             columns.count * columns.step);
  } else {
    add_runs(list, corner, rows, columns, x.channels);
  }
}

static void add_weights(kp_prefetch_list *list, const kp_conv_step *step) {
  if (!kp_is_whole_panels(step->block->conv, step->filters)) return;
  const kp_filter_strip strip = kp_stored_weights(step);
  const size_t panels = kp_ceil_div(kp_length(step->filters), KP_FILTER_PANEL);
  add_runs(list, (uintptr_t)strip.data, (repeat){panels, strip.panel_step},
           (repeat){kp_conv_taps(step->block->conv), strip.tap_step},
           kp_length(step->channels) * kp_div(strip.tap_step, kp_conv_depth(step->block->conv)));
}

static void add_outputs(kp_prefetch_list *list, const kp_conv_step *step) {
  const kp_conv_block *block = step->block;
  const bool is_first_use = kp_is_winograd(block->tiling->form)
                                ? step->channels.end == block->channels
                                : step->channels.begin == 0;
  if (!is_first_use || block->conv->writes_channels_first) return;
  const kp_output output = kp_step_output(step);
  const repeat rows = {kp_length(block->images) * block->rows.output, block->y_steps.row};
  const repeat columns = {block->columns.output, block->y_steps.column};
  if (output.addend)
    add_runs(list, (uintptr_t)output.addend, rows, columns, kp_length(step->filters));
  add_runs(list, (uintptr_t)output.y, rows, columns, kp_length(step->filters));
}

/* A small input is still in the cache from the op that wrote it. */
static bool is_likely_cached(const kp_conv *conv) {
  const size_t values = conv->images * conv->rows.input * conv->columns.input * conv->channels;
  return values * sizeof(float) <= kp_this_machine()->l2 / 4;
}

kp_prefetch_list kp_list_prefetches(const kp_conv_step *step) {
  const kp_conv_block *block = step->block;
  kp_prefetch_list list = {block->scratch.prefetches, 0};
  const bool lists_images =
      kp_conv_taps(block->conv) > 1 || !kp_this_machine()->tuning.follows_pixels;
  const kp_conv_step next = kp_next_step(*step);
  if (next.block) {
    /* Winograd's steps are too short for so long a list, and find float32 weights themselves. */
    if ((block->tiling->form == KP_DIRECT || !kp_holds_floats(block->conv)) &&
        !next.block->has_weights_at_hand) {
      add_weights(&list, &next);
    }
    if (lists_images) add_outputs(&list, &next);
  }
  /* The steps over these channels share out the inputs of the next ones. */
  kp_conv_step last = *step;
  last.filters.end = block->filters.end;
  const kp_conv_step after = kp_next_step(last);
  if (lists_images && after.block && !is_likely_cached(block->conv)) {
    const size_t strip = kp_step_strip(block);
    add_inputs(&list, kp_block_inputs(after.block, after.channels),
               kp_div(step->filters.begin - block->filters.begin, strip),
               kp_ceil_div(kp_length(block->filters), strip));
  }
  return list;
}
