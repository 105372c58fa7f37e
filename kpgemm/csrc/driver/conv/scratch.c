/* The sizes and places of a task's scratch. */
#include "driver/conv/block.h"

/* The direct form computes one of Winograd's tiles again from at most 4 x 4 windows of 3 x 3. */
enum { TILE_PIXELS = 16, TILE_INPUTS = 144 };

kp_conv_scratch kp_lay_out_scratch(const kp_conv *conv, const kp_tiling *tiling, kp_arena *arena) {
  const kp_conv_kernels *kernels = kp_best_conv_kernels();
  const size_t images = kp_largest_part(tiling->images), rows = kp_largest_part(tiling->rows);
  const size_t columns = kp_largest_part(tiling->columns), pixels = images * rows * columns;
  const size_t filters = kp_largest_part(tiling->filters), channels = tiling->kernel_channels;
  const size_t weights = kp_conv_taps(conv) * channels;
  size_t inputs =
      images * kp_patch_length(&conv->rows, rows) * kp_patch_length(&conv->columns, columns);
  kp_conv_scratch scratch = {0};
  if (conv->writes_channels_first)
    scratch.upright_y = kp_carve(arena, pixels * filters, sizeof(float));
  if (tiling->form == KP_DEPTHWISE) {
    if (conv->reads_channels_first || conv->filters != conv->channels) {
      scratch.patch = kp_carve(arena, inputs * filters, sizeof(float));
    }
    scratch.widened_filters =
        kp_carve(arena, weights * kp_round_up(filters, KP_FILTER_PANEL), sizeof(float));
    return scratch;
  }
  if (kp_is_winograd(tiling->form)) {
    const kp_conv_form form = tiling->form;
    const size_t tiles = images * kp_tiles_along(kp_row_scheme(form), conv->rows.dilation, rows) *
                         kp_tiles_along(kp_column_scheme(form), conv->columns.dilation, columns);
    const size_t points = kp_form_points(form),
                 strip = kp_min(kp_round_up(filters, KP_FILTER_PANEL), kernels->winograd_strip);
    scratch.inputs =
        kp_carve(arena, points * kp_point_step(tiles, KP_WINOGRAD_DEPTH), sizeof(float));
    scratch.sums = kp_carve(
        arena, kp_ceil_div(filters, strip) * points * kp_point_step(tiles, strip), sizeof(float));
    scratch.tiles = kp_carve(arena, tiles, sizeof *scratch.tiles);
    inputs = kp_max(conv->reads_channels_first ? inputs : 0, TILE_INPUTS);
  }
  scratch.patch = kp_carve(arena, inputs * channels, sizeof(float));
  if (tiling->form == KP_PRODUCT) return scratch;
  scratch.offsets =
      kp_carve(arena, tiling->form == KP_DIRECT ? pixels : TILE_PIXELS, sizeof *scratch.offsets);
  scratch.prefetches = kp_carve(arena, KP_MOST_PREFETCHES, sizeof(uintptr_t));
  scratch.window = kp_carve(arena, weights, sizeof *scratch.window);
  const size_t strip = kp_min(kp_round_up(filters, KP_FILTER_PANEL), kernels->direct_strip);
  scratch.widened_filters = kp_carve(arena, weights * strip, sizeof(float));
  return scratch;
}
