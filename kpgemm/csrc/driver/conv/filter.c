/* Finds a step's weights in the stored filter. */
#include <string.h>

#include "driver/conv/block.h"
#include "formats/half.h"
#include "formats/panels.h"
#include "kernels/basic/basic.h"

/* The stored panel that holds a filter. Those after the last whole one are narrower. */
static kp_range panel_of(const kp_conv *conv, size_t filter) {
  kp_range panel = {0, filter - (filter % KP_FILTER_PANEL)};
  do {
    panel = (kp_range){panel.end, panel.end + kp_panel_width(KP_KN16, conv->filters - panel.end)};
  } while (panel.end <= filter);
  return panel;
}

/* Fills a row of a panel with one weight under pseudo-random signs. Lanes that have no filter of
 * their own keep these, and their sums are never stored. They show Winograd's forms how large each
 * output's inputs are, where the sums of one or two real filters would often be near 0 by chance.
 */
static void fill_spare_lanes(float weight, size_t index, float *row) {
  static const uint32_t BITS[KP_FILTER_PANEL] = {1,   2,   4,    8,    16,   32,   64,    128,
                                                 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  const uint32_t signs = kp_scramble((uint32_t)index) >> 16, bits = kp_bits_of(weight);
  for (size_t lane = 0; lane < KP_FILTER_PANEL; lane++) {
    row[lane] = kp_float_of(bits ^ (signs & BITS[lane] ? 0x80000000U : 0));
  }
}

static float weight_at(const kp_conv *conv, kp_dtype type, size_t index) {
  if (type == KP_FLOAT32) return ((const float *)conv->filter.data)[index];
  const uint16_t half = ((const uint16_t *)conv->filter.data)[index];
  return type == KP_FLOAT16 ? kp_widen_f16(half) : kp_widen_bf16(half);
}

static void widen_panel(const kp_conv *conv, kp_range filters, kp_range channels, float *to) {
  const size_t taps = kp_conv_taps(conv), depth = kp_conv_depth(conv);
  const size_t count = kp_length(channels);
  const kp_dtype type = kp_stored_type(conv->filter.format.precision);
  for (size_t filter = filters.begin, taken = 0; filter < filters.end; filter += taken) {
    const kp_range panel = panel_of(conv, filter);
    const size_t width = panel.end - panel.begin;
    taken = kp_min(panel.end, filters.end) - filter;
    const size_t first =
        (panel.begin * taps * depth) + (channels.begin * width) + (filter - panel.begin);
    float *row = to + (filter - filters.begin);
    const bool fills = filter == filters.begin && kp_length(filters) < KP_FILTER_PANEL;
    for (size_t tap = 0; tap < taps; tap++) {
      for (size_t c = 0; c < count; c++, row += KP_FILTER_PANEL) {
        const size_t index = (tap * depth) + c;
        const size_t at = first + (index * width);
        if (fills) fill_spare_lanes(weight_at(conv, type, at), index + channels.begin, row);
        if (type == KP_FLOAT32)
          memcpy(row, (const float *)conv->filter.data + at, taken * sizeof *row);
        for (size_t i = 0; type != KP_FLOAT32 && i < taken; i++)
          row[i] = weight_at(conv, type, at + i);
      }
    }
  }
}

kp_filter_strip kp_stored_weights(const kp_conv_step *step) {
  const kp_conv *conv = step->block->conv;
  const size_t taps = kp_conv_taps(conv), depth = kp_conv_depth(conv);
  const size_t bytes = kp_element_bytes(conv->filter.format.precision);
  const size_t start =
      (step->filters.begin * taps * depth) + (step->channels.begin * KP_FILTER_PANEL);
  const size_t tap_step = depth * KP_FILTER_PANEL * bytes / sizeof(float);
  return (kp_filter_strip){(const float *)((const char *)conv->filter.data + (start * bytes)),
                           taps * tap_step, tap_step};
}

kp_filter_strip kp_step_weights(const kp_conv_step *step) {
  const kp_conv_block *block = step->block;
  const kp_conv *conv = block->conv;
  const kp_range filters = step->filters, channels = step->channels;
  if (kp_reads_in_place(conv, filters)) return kp_stored_weights(step);
  const size_t taps = kp_conv_taps(conv), tap_step = kp_length(channels) * KP_FILTER_PANEL;
  float *to = block->scratch.widened_filters;
  for (size_t filter = filters.begin; filter < filters.end; filter += KP_FILTER_PANEL) {
    const kp_conv_step panel = {block, kp_step_from(filter, KP_FILTER_PANEL, filters.end),
                                channels};
    if (kp_holds_floats(conv) || !kp_is_whole_panels(conv, panel.filters)) {
      widen_panel(conv, panel.filters, channels, to);
    } else {
      const kp_filter_strip halves = kp_stored_weights(&panel);
      for (size_t tap = 0; tap < taps; tap++) {
        kp_basic()->widen(kp_stored_type(conv->filter.format.precision),
                          halves.data + (tap * halves.tap_step), tap_step, to + (tap * tap_step));
      }
    }
    to += taps * tap_step;
  }
  return (kp_filter_strip){block->scratch.widened_filters, taps * tap_step, tap_step};
}
