/* The sizes and places of a task's scratch. */
#include "driver/conv/block.h"

/* The direct form computes one of Winograd's tiles again from at most 4 x 4 windows of 3 x 3. */
enum { TILE_PIXELS = 16, TILE_INPUTS = 144 };

/* For a stored form, with `count` staged rows. */
static void lay_out_rows(const kp_conv *conv, const kp_tiling *tiling, size_t count,
                         kp_arena *arena, kp_staged_scratch *own) {
  const kp_staged_kernels *kernels = kp_staged_kernels_of(tiling);
  kp_segments shape;
  kp_find_segments(&conv->filter.format, &shape);
  const size_t depth = shape.depth, features = kp_round_up(depth + 1, KP_ROTATED);
  char *memory = kp_carve(arena, count + kernels->tile_rows, kp_staged_stride(kernels, depth));
  own->rows = (char **)kp_carve(arena, count, sizeof *own->rows);
  if (own->rows) kp_place_rows(kernels, count, depth, memory, own->rows);
  own->scales = kp_carve(arena, count, sizeof(float));
  own->factors = kp_carve(arena, features, sizeof(float));
  own->filter_scales =
      kp_carve(arena, kp_form_terms(conv, tiling->form) * KP_STORED_STRIP, sizeof(float));
  const size_t for_tiles = KP_TILE_LINE_ROWS * kp_tile_line_stride(depth) * sizeof(float);
  own->for_kernels = kp_carve(
      arena, 1,
      kp_max(features * kernels->scratch_bytes, kp_is_winograd(tiling->form) ? for_tiles : 0));
}

static void lay_out_stored(const kp_conv *conv, const kp_tiling *tiling, kp_arena *arena,
                           kp_conv_scratch *scratch) {
  const kp_conv_form form = tiling->form;
  const size_t images = kp_largest_part(tiling->images), rows = kp_largest_part(tiling->rows);
  const size_t columns = kp_largest_part(tiling->columns);
  size_t gathered = kp_patch_length(&conv->columns, columns);
  if (kp_is_winograd(form)) {
    const size_t across = kp_tiles_along(kp_column_scheme(form), conv->columns.dilation, columns);
    const size_t tiles =
        images * kp_tiles_along(kp_row_scheme(form), conv->rows.dilation, rows) * across;
    /* An odd count keeps a tile's points in different cache sets. */
    const size_t together = kp_staged_kernels_of(tiling)->interleaved;
    scratch->staged.point_rows = (kp_ceil_div(tiles, together) | 1) * together;
    lay_out_rows(conv, tiling, kp_form_points(form) * scratch->staged.point_rows, arena,
                 &scratch->staged);
    scratch->sums = kp_carve(arena, kp_form_points(form) * kp_point_step(tiles, KP_STORED_STRIP),
                             sizeof(float));
    gathered = kp_scheme_points(kp_row_scheme(form)) *
               ((across * kp_scheme_advance(kp_column_scheme(form))) + 2);
  } else {
    const size_t pixels = images * rows * columns;
    lay_out_rows(conv, tiling, images * kp_patch_length(&conv->rows, rows) * gathered, arena,
                 &scratch->staged);
    scratch->offsets = kp_carve(arena, pixels, sizeof *scratch->offsets);
    scratch->staged.picked_rows = (char **)kp_carve(arena, pixels, sizeof(char *));
    scratch->staged.picked_scales = kp_carve(arena, pixels, sizeof(float));
  }
  if (conv->reads_channels_first)
    scratch->patch = kp_carve(arena, gathered * kp_conv_depth(conv), sizeof(float));
}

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
  if (conv->has_stored_form) {
    lay_out_stored(conv, tiling, arena, &scratch);
    return scratch;
  }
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
  if (tiling->form == KP_PRODUCT && kp_multiplies_in_place(conv)) return scratch;
  scratch.patch = kp_carve(arena, (inputs * channels) + KP_UNFOLDING_SLACK, sizeof(float));
  if (tiling->form == KP_PRODUCT) {
    const size_t unfolded = kp_conv_taps(conv) > 1 ? (pixels * weights) + KP_UNFOLDING_SLACK : 0;
    scratch.inputs = kp_carve(arena, unfolded, sizeof(float));
    return scratch;
  }
  scratch.offsets =
      kp_carve(arena, tiling->form == KP_DIRECT ? pixels : TILE_PIXELS, sizeof *scratch.offsets);
  scratch.prefetches = kp_carve(arena, KP_MOST_PREFETCHES, sizeof(uintptr_t));
  scratch.window = kp_carve(arena, weights, sizeof *scratch.window);
  const size_t strip = kp_min(kp_round_up(filters, KP_FILTER_PANEL), kernels->direct_strip);
  scratch.widened_filters = kp_carve(arena, weights * strip, sizeof(float));
  return scratch;
}
