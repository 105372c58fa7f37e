#include "driver/conv/form.h"

const char *const kp_conv_form_names[KP_CONV_FORMS] = {
    [KP_WINOGRAD_4X4] = "conv-winograd4",
    [KP_WINOGRAD_2X2] = "conv-winograd2",
    [KP_WINOGRAD_2X2_STRIDED] = "conv-winograd2-strided",
    [KP_WINOGRAD_1X4] = "conv-winograd4-1d",
    [KP_DIRECT] = "conv-direct",
    [KP_DEPTHWISE] = "conv-depthwise",
    [KP_PRODUCT] = "conv-product"};

/* What it costs to transform one vector at one point, in vector multiply-adds. */
enum { FILTER_COST = 9, INPUT_COST = 10, OUTPUT_COST = 10 };
/* A usual block: it transforms its filters once, and its inputs once. */
enum { USUAL_TILES = 48, USUAL_FILTERS = 128 };

/* From here up, a float32 1 x 1 layer is as fast in the direct form as in a product, and up to half
 * as fast again where it has a stride or its filters end in narrow panels. */
enum { DIRECT_PIXELS = 16 };
/* The least block has dilation x dilation tiles, which have to fit in the cache. */
enum { MOST_DILATION = 8 };

static bool scheme_fits(kp_scheme scheme, const kp_axis *axis) {
  if (scheme == KP_ONE_TAP) return axis->size == 1;
  if (scheme == KP_F2_STRIDED) return axis->size == 3 && axis->stride == 2 && axis->dilation == 1;
  return axis->size == 3 && axis->stride == 1 && axis->dilation <= MOST_DILATION;
}

bool kp_form_applies(const kp_conv *conv, kp_conv_form form) {
  const kp_axis *rows = &conv->rows, *columns = &conv->columns;
  if (form == KP_PRODUCT) {
    return conv->groups == 1 && kp_reads_one_input(rows) && kp_reads_one_input(columns);
  }
  if (conv->filter.format.precision != KP_F32) return false;
  if (form == KP_DIRECT) return true;
  if (form == KP_DEPTHWISE) return conv->groups > 1 && conv->groups == conv->channels;
  /* A staged patch keeps a dilated window's taps apart, where a tile needs them in one grid. */
  if (conv->reads_channels_first && (rows->dilation > 1 || columns->dilation > 1)) return false;
  return scheme_fits(kp_row_scheme(form), rows) && scheme_fits(kp_column_scheme(form), columns);
}

static double tile_count(const kp_conv *conv, kp_conv_form form) {
  const kp_axis *rows = &conv->rows, *columns = &conv->columns;
  return (double)conv->images *
         (double)kp_tiles_along(kp_row_scheme(form), rows->dilation, rows->output) *
         (double)kp_tiles_along(kp_column_scheme(form), columns->dilation, columns->output);
}

double kp_form_multiplications(const kp_conv *conv, kp_conv_form form) {
  const double pairs = (double)kp_conv_depth(conv) * (double)conv->filters;
  if (kp_is_winograd(form)) return pairs * tile_count(conv, form) * (double)kp_form_points(form);
  return pairs * (double)conv->images * (double)conv->rows.output * (double)conv->columns.output *
         (double)kp_conv_taps(conv);
}

static double at_least_one(double value) { return value < 1 ? 1 : value; }

/* In vector multiply-adds, for one group. */
static double cost_of(const kp_conv *conv, kp_conv_form form, size_t lanes) {
  const size_t depth = kp_conv_depth(conv), filters = kp_div(conv->filters, conv->groups);
  const double vectors = (double)kp_ceil_div(filters, lanes);
  const double products = kp_form_multiplications(conv, form) / (double)conv->filters * vectors;
  /* With a stride, the direct form stages more inputs for the same work. */
  if (form == KP_DIRECT) return products * (conv->columns.stride > 1 ? 1.2 : 1);
  const double tiles = tile_count(conv, form);
  const double weights = (double)depth * vectors * at_least_one(tiles / USUAL_TILES);
  const double inputs =
      tiles * (double)kp_ceil_div(depth, lanes) * at_least_one((double)filters / USUAL_FILTERS);
  return products +
         ((double)kp_form_points(form) *
          ((FILTER_COST * weights) + (INPUT_COST * inputs) + (OUTPUT_COST * tiles * vectors)));
}

kp_conv_form kp_choose_form(const kp_conv *conv) {
  const size_t pixels = conv->images * conv->rows.output * conv->columns.output;
  if (kp_form_applies(conv, KP_PRODUCT) &&
      (conv->filter.format.precision != KP_F32 || pixels < DIRECT_PIXELS)) {
    return KP_PRODUCT;
  }
  if (kp_form_applies(conv, KP_DEPTHWISE)) return KP_DEPTHWISE;
  const size_t lanes = conv->lanes;
  kp_conv_form best = KP_DIRECT;
  double least = cost_of(conv, best, lanes);
  for (kp_conv_form form = 0; kp_is_winograd(form); form++) {
    const double cost = kp_form_applies(conv, form) ? cost_of(conv, form, lanes) : least;
    if (cost < least) {
      least = cost;
      best = form;
    }
  }
  return best;
}

double kp_form_work(const kp_conv *conv, kp_conv_form form) {
  const double lanes = (double)conv->lanes;
  if (kp_is_winograd(form)) return cost_of(conv, form, conv->lanes) * lanes * (double)conv->groups;
  /* A vector holds filters of one group, except in the depthwise form. */
  const size_t filters = form == KP_DEPTHWISE ? conv->filters : kp_div(conv->filters, conv->groups);
  const double padding = (double)kp_ceil_div(filters, conv->lanes) * lanes / (double)filters;
  return kp_form_multiplications(conv, form) * padding;
}
