/* The sizes and places of a task's scratch. */
#include "driver/conv/block.h"

/* The direct form computes one of Winograd's tiles again from at most 4 x 4 windows of 3 x 3. */
enum { TILE_PIXELS = 16, TILE_INPUTS = 144 };

typedef struct {
  char *memory; /* NULL while only counting */
  size_t bytes;
} arena;

static void *take(arena *from, size_t count, size_t size) {
  void *place = from->memory ? from->memory + from->bytes : NULL;
  from->bytes += kp_round_up(count * size, KP_CACHE_LINE);
  return place;
}

static kp_conv_scratch lay_out(const kp_conv *conv, const kp_tiling *tiling,
                               const kp_conv_kernels *kernels, arena *from) {
  const size_t images = kp_largest_part(tiling->images), rows = kp_largest_part(tiling->rows);
  const size_t columns = kp_largest_part(tiling->columns), pixels = images * rows * columns;
  const size_t filters = kp_largest_part(tiling->filters), channels = tiling->kernel_channels;
  const size_t weights = kp_conv_taps(conv) * channels;
  size_t inputs =
      images * kp_patch_length(&conv->rows, rows) * kp_patch_length(&conv->columns, columns);
  kp_conv_scratch scratch = {0};
  if (conv->writes_channels_first) scratch.upright_y = take(from, pixels * filters, sizeof(float));
  if (tiling->form == KP_DEPTHWISE) {
    if (conv->reads_channels_first || conv->filters != conv->channels) {
      scratch.patch = take(from, inputs * filters, sizeof(float));
    }
    scratch.widened_filters =
        take(from, weights * kp_round_up(filters, KP_FILTER_PANEL), sizeof(float));
    return scratch;
  }
  if (kp_is_winograd(tiling->form)) {
    const kp_conv_form form = tiling->form;
    const size_t tiles = images * kp_tiles_along(kp_row_scheme(form), conv->rows.dilation, rows) *
                         kp_tiles_along(kp_column_scheme(form), conv->columns.dilation, columns);
    const size_t points = kp_form_points(form),
                 strip = kp_min(kp_round_up(filters, KP_FILTER_PANEL), kernels->winograd_strip);
    scratch.inputs = take(from, points * kp_point_step(tiles, KP_WINOGRAD_DEPTH), sizeof(float));
    scratch.sums = take(from, kp_ceil_div(filters, strip) * points * kp_point_step(tiles, strip),
                        sizeof(float));
    scratch.tiles = take(from, tiles, sizeof *scratch.tiles);
    inputs = kp_max(conv->reads_channels_first ? inputs : 0, TILE_INPUTS);
  }
  scratch.patch = take(from, inputs * channels, sizeof(float));
  if (tiling->form == KP_PRODUCT) return scratch;
  scratch.offsets =
      take(from, tiling->form == KP_DIRECT ? pixels : TILE_PIXELS, sizeof *scratch.offsets);
  scratch.prefetches = take(from, KP_MOST_PREFETCHES, sizeof(uintptr_t));
  scratch.window = take(from, weights, sizeof *scratch.window);
  const size_t strip = kp_min(kp_round_up(filters, KP_FILTER_PANEL), kernels->direct_strip);
  scratch.widened_filters = take(from, weights * strip, sizeof(float));
  return scratch;
}

size_t kp_conv_scratch_bytes(const kp_conv *conv, const kp_tiling *tiling,
                             const kp_conv_kernels *kernels) {
  arena counted = {NULL, 0};
  lay_out(conv, tiling, kernels, &counted);
  return counted.bytes;
}

kp_conv_scratch kp_lay_out_scratch(const kp_conv *conv, const kp_tiling *tiling,
                                   const kp_conv_kernels *kernels, void *memory) {
  return lay_out(conv, tiling, kernels, &(arena){memory, 0});
}
