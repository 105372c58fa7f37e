/* Finds a step's weights in the stored filter. */
#include <string.h>

#include "driver/conv/block.h"
#include "formats/half.h"
#include "formats/panels.h"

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

static void widen_panel(const kp_conv *conv, kp_range filters, kp_range channels, float *to) {
  const size_t taps = kp_conv_taps(conv), depth = kp_conv_depth(conv);
  const size_t count = kp_length(channels);
  for (size_t filter = filters.begin, taken = 0; filter < filters.end; filter += taken) {
    const kp_range panel = panel_of(conv, filter);
    const size_t width = panel.end - panel.begin;
    taken = kp_min(panel.end, filters.end) - filter;
    const float *from = (const float *)conv->filter.data + (panel.begin * taps * depth) +
                        (channels.begin * width) + (filter - panel.begin);
    float *row = to + (filter - filters.begin);
    const bool fills = filter == filters.begin && kp_length(filters) < KP_FILTER_PANEL;
    for (size_t tap = 0; tap < taps; tap++) {
      for (size_t c = 0; c < count; c++, row += KP_FILTER_PANEL) {
        const size_t index = (tap * depth) + c;
        if (fills) fill_spare_lanes(from[index * width], index + channels.begin, row);
        memcpy(row, from + (index * width), taken * sizeof *row);
      }
    }
  }
}

kp_filter_strip kp_step_weights(const kp_conv_step *step) {
  const kp_conv_block *block = step->block;
  const kp_conv *conv = block->conv;
  const kp_range filters = step->filters, channels = step->channels;
  const size_t taps = kp_conv_taps(conv);
  if (kp_is_whole_panels(conv, filters)) {
    const size_t depth = kp_conv_depth(conv), tap_step = depth * KP_FILTER_PANEL;
    const size_t start = (filters.begin * taps * depth) + (channels.begin * KP_FILTER_PANEL);
    return (kp_filter_strip){(const float *)conv->filter.data + start, taps * tap_step, tap_step};
  }
  const size_t tap_step = kp_length(channels) * KP_FILTER_PANEL;
  float *to = block->scratch.widened_filters;
  for (size_t filter = filters.begin; filter < filters.end; filter += KP_FILTER_PANEL) {
    widen_panel(conv, kp_step_from(filter, KP_FILTER_PANEL, filters.end), channels, to);
    to += taps * tap_step;
  }
  return (kp_filter_strip){block->scratch.widened_filters, taps * tap_step, tap_step};
}
