#include "driver/conv/form.h"

#include <float.h>
#include <math.h>

#include "driver/conv/block.h"
#include "formats/format.h"

/* What it costs to transform one vector at one point, in vector multiply-adds. */
enum { FILTER_COST = 9, INPUT_COST = 10, OUTPUT_COST = 10 };
/* The same for copying one vector of a window, and converting it. */
enum { UNFOLDING_COST = 25 };
static const float LEAST_UNFOLDING_GAIN = 1.5F;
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

static bool is_one_matrix(const kp_conv *conv, kp_conv_form form) {
  (void)form;
  return conv->groups == 1;
}

static bool is_depthwise(const kp_conv *conv, kp_conv_form form) {
  (void)form;
  return conv->groups > 1 && conv->groups == conv->channels;
}

static bool schemes_fit(const kp_conv *conv, kp_conv_form form) {
  const kp_axis *rows = &conv->rows, *columns = &conv->columns;
  return scheme_fits(kp_row_scheme(form), rows) && scheme_fits(kp_column_scheme(form), columns);
}

static bool tiles_fit(const kp_conv *conv, kp_conv_form form) {
  /* A staged patch keeps a dilated window's taps apart, where a tile needs them in one grid. */
  const bool is_dilated = conv->rows.dilation > 1 || conv->columns.dilation > 1;
  return !(conv->reads_channels_first && is_dilated) && schemes_fit(conv, form);
}

bool kp_can_store(const kp_conv *conv, kp_conv_form form) {
  return form == KP_DIRECT || (kp_is_winograd(form) && schemes_fit(conv, form));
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

static double vectors_of(const kp_conv *conv, size_t values) {
  return (double)kp_ceil_div(values, conv->lanes);
}

static double products_cost(const kp_conv *conv, kp_conv_form form) {
  return kp_form_multiplications(conv, form) / (double)conv->filters *
         vectors_of(conv, kp_div(conv->filters, conv->groups));
}

/* With a stride, the direct form stages more inputs for the same work. */
static double direct_cost(const kp_conv *conv, kp_conv_form form) {
  return products_cost(conv, form) * (conv->columns.stride > 1 ? 1.2 : 1);
}

/* A 1 x 1 layer takes it on a few pixels, or if its weights are not float32. Any other layer does
 * if the precision has no other form, or this CPU has faster arithmetic for its products. */
static double unfolded_cost(const kp_conv *conv, kp_conv_form form) {
  const size_t pixels = conv->images * conv->rows.output * conv->columns.output;
  if (kp_reads_one_input(&conv->rows) && kp_reads_one_input(&conv->columns)) {
    return pixels < DIRECT_PIXELS || !kp_holds_floats(conv) ? 0 : DBL_MAX;
  }
  if (conv->is_hypothetical) return DBL_MAX;
  const float gain =
      kp_choose_method(
          &(kp_problem){.format = conv->filter.format, .m = pixels, .x_depth = 1, .y_column = 1})
          ->gain;
  const double unfolding =
      UNFOLDING_COST * (double)pixels * vectors_of(conv, conv->filter.format.k);
  return gain > LEAST_UNFOLDING_GAIN ? (products_cost(conv, form) / gain) + unfolding : DBL_MAX;
}

static double winograd_cost(const kp_conv *conv, kp_conv_form form) {
  const size_t depth = kp_conv_depth(conv), filters = kp_div(conv->filters, conv->groups);
  const double vectors = vectors_of(conv, filters);
  const double tiles = tile_count(conv, form);
  const double weights = (double)depth * vectors * at_least_one(tiles / USUAL_TILES);
  const double inputs =
      tiles * vectors_of(conv, depth) * at_least_one((double)filters / USUAL_FILTERS);
  return products_cost(conv, form) +
         ((double)kp_form_points(form) *
          ((FILTER_COST * weights) + (INPUT_COST * inputs) + (OUTPUT_COST * tiles * vectors)));
}

/* A form without `applies` takes any layer, and one without `cost` is the best where it applies. */
#define WINOGRAD tiles_fit, winograd_cost, kp_run_winograd, kp_run_staged_winograd
const kp_conv_method kp_conv_methods[KP_CONV_FORMS] = {
    [KP_WINOGRAD_4X4] = {"conv-winograd4", WINOGRAD},
    [KP_WINOGRAD_2X2] = {"conv-winograd2", WINOGRAD},
    [KP_WINOGRAD_2X2_STRIDED] = {"conv-winograd2-strided", WINOGRAD},
    [KP_WINOGRAD_1X4] = {"conv-winograd4-1d", WINOGRAD},
    [KP_DIRECT] = {"conv-direct", NULL, direct_cost, kp_run_direct, kp_run_staged_direct},
    [KP_DEPTHWISE] = {"conv-depthwise", is_depthwise, NULL, kp_run_depthwise, NULL},
    [KP_PRODUCT] = {"conv-product", is_one_matrix, unfolded_cost, kp_run_product, NULL}};

kp_conv_form kp_choose_form(const kp_conv *conv) {
  if (conv->has_stored_form) return conv->stored_form;
  const unsigned forms = kp_precisions[conv->filter.format.precision].conv_forms;
  kp_conv_form best = KP_DIRECT;
  double least = INFINITY;
  for (kp_conv_form form = 0; form < KP_CONV_FORMS; form++) {
    const kp_conv_method *method = &kp_conv_methods[form];
    if (!(forms >> form & 1) || (method->applies && !method->applies(conv, form))) continue;
    const double cost = method->cost ? method->cost(conv, form) : 0;
    if (cost < least) {
      least = cost;
      best = form;
    }
  }
  return best;
}

double kp_form_work(const kp_conv *conv, kp_conv_form form) {
  const double lanes = (double)conv->lanes;
  if (kp_is_winograd(form) && !conv->has_stored_form)
    return winograd_cost(conv, form) * lanes * (double)conv->groups;
  /* A vector holds filters of one group, except in the depthwise form. */
  const size_t filters = form == KP_DEPTHWISE ? conv->filters : kp_div(conv->filters, conv->groups);
  const double padding = vectors_of(conv, filters) * lanes / (double)filters;
  return kp_form_multiplications(conv, form) * padding;
}
