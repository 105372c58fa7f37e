/* Every form of convolution against a sum in doubles, and the pools, with each tensor next to a
 * guard page. Usage: test_conv EFFORT */
#include <math.h>
#include <string.h>

#include "driver/conv/block.h"
#include "driver/conv/conv.h"
#include "formats/format.h"
#include "op_support.h"

/* That of the layers that are being made. An integer filter is stored for its form. */
static kp_precision precision = KP_F32;

typedef struct {
  kp_conv conv;
  guarded x, filter, bias, residual, y, parts[2];
  float *plain; /* the filter as (rows, columns, channels, filters) */
  size_t outputs;
} layer;

static size_t pick(const size_t *choices, size_t count) { return choices[random_below(count)]; }
#define ONE_OF(...) \
  pick((const size_t[]){__VA_ARGS__}, sizeof((const size_t[]){__VA_ARGS__}) / sizeof(size_t))

static float *random_values(guarded *buffer, size_t count) {
  *buffer = guarded_new(count * sizeof(float));
  float *values = buffer->data;
  for (size_t i = 0; i < count; i++) values[i] = (float)random_below(9) - 4;
  return values;
}

/* An axis with `outputs` outputs, and any padding from none to more than the window's extent. */
static kp_axis random_axis(size_t outputs, size_t size, size_t stride, size_t dilation, bool pads) {
  kp_axis axis = {0, outputs, size, stride, dilation, 0};
  const size_t padded = ((outputs - 1) * stride) + kp_extent(&axis) + random_below(stride);
  const size_t before = pads ? kp_min(random_below(kp_extent(&axis) + 2), padded - 1) : 0;
  const size_t after = pads ? kp_min(random_below(kp_extent(&axis) + 2), padded - before - 1) : 0;
  axis.input = padded - before - after;
  axis.first = -(ptrdiff_t)before;
  return axis;
}

static kp_axis axis_for_scheme(kp_scheme scheme, size_t outputs, size_t dilation) {
  if (scheme == KP_ONE_TAP) return random_axis(outputs, 1, ONE_OF(1, 1, 2), 1, true);
  if (scheme == KP_F2_STRIDED) return random_axis(outputs, 3, 2, 1, true);
  return random_axis(outputs, 3, 1, dilation, true);
}

static kp_axis axis_for_form(const kp_conv *conv, kp_conv_form form, bool down, size_t outputs) {
  if (form == KP_PRODUCT && random_below(2)) {
    return random_axis(outputs, 1, ONE_OF(1, 1, 2, 3), 1, false);
  }
  const size_t dilation = ONE_OF(1, 1, 1, 2, 3);
  if (kp_is_winograd(form)) {
    return axis_for_scheme(down ? kp_row_scheme(form) : kp_column_scheme(form), outputs,
                           conv->reads_channels_first && !conv->has_stored_form ? 1 : dilation);
  }
  const size_t size = down ? ONE_OF(1, 1, 2, 3) : ONE_OF(1, 2, 3, 3, 5, 7);
  return random_axis(outputs, size, ONE_OF(1, 1, 2, 4), dilation, random_below(3));
}

/* What a tap adds to one of Winograd's points along an axis. */
static float share_of_tap(kp_scheme scheme, size_t point, size_t tap) {
  static const float f2[][3] = {{1, 0, 0}, {1, 1, 1}, {1, -1, 1}, {0, 0, 1}};
  static const float strided[][3] = {{1, 0, 0}, {0, 1, 0}, {1, 0, 1}, {0, 1, 0}, {0, 0, 1}};
  static const double places[] = {0, M_SQRT1_2, -M_SQRT1_2, M_SQRT2, -M_SQRT2};
  if (scheme == KP_F4)
    return point == 5 ? (float)(tap == 2) : (float)pow(places[point], (double)tap);
  return scheme == KP_ONE_TAP ? 1 : (scheme == KP_F2 ? f2 : strided)[point][tap];
}

static float stored_weight(const layer *test, size_t term, size_t channel, size_t filter) {
  const kp_conv *conv = &test->conv;
  const size_t tap_step = kp_conv_depth(conv) * conv->filters;
  const float *w = test->plain + (channel * conv->filters) + filter;
  if (conv->stored_form == KP_DIRECT) return w[term * tap_step];
  const kp_scheme down = kp_row_scheme(conv->stored_form),
                  across = kp_column_scheme(conv->stored_form);
  const size_t points = kp_scheme_points(across);
  float sum = 0;
  for (size_t tap = 0; tap < kp_conv_taps(conv); tap++) {
    sum += share_of_tap(down, term / points, tap / 3) *
           share_of_tap(across, term % points, tap % 3) * w[tap * tap_step];
  }
  return sum;
}

static void arrange_group(const layer *test, size_t group, float *matrix) {
  const kp_conv *conv = &test->conv;
  const size_t filters = conv->filters / conv->groups, padded = kp_round_up(filters, 16);
  for (size_t channel = 0; channel < kp_conv_depth(conv); channel++) {
    for (size_t first = 0; first < padded; first += 64) {
      for (size_t term = 0; term < kp_form_terms(conv, conv->stored_form); term++) {
        for (size_t i = first; i < kp_min(first + 64, padded); i++) {
          *matrix++ = i < filters ? stored_weight(test, term, channel, (group * filters) + i) : 0;
        }
      }
    }
  }
}

static void pack_filter(layer *test) {
  kp_conv *conv = &test->conv;
  kp_format format = {KP_KN16, precision, kp_conv_taps(conv) * kp_conv_depth(conv), conv->filters};
  const size_t matrices = conv->has_stored_form ? conv->groups : 1;
  if (conv->has_stored_form) {
    format.k = kp_conv_depth(conv);
    format.n = kp_form_terms(conv, conv->stored_form) * kp_round_up(conv->filters / matrices, 16);
  }
  size_t bytes = 0;
  CHECK(kp_packed_bytes(&format, &bytes) == KP_OK, "size");
  test->filter = guarded_new(matrices * bytes);
  conv->filter = (kp_packed){format, test->filter.data, matrices * bytes};
  float *arranged = malloc(format.k * format.n * sizeof(float));
  for (size_t i = 0; i < matrices; i++) {
    if (conv->has_stored_form) arrange_group(test, i, arranged);
    CHECK(kp_pack(&format, conv->has_stored_form ? arranged : test->plain, (ptrdiff_t)format.n, 1,
                  (char *)test->filter.data + (i * bytes), bytes) == KP_OK,
          "packing");
  }
  free(arranged);
}

static void fill_tensors(layer *test) {
  kp_conv *conv = &test->conv;
  const size_t weights = kp_conv_taps(conv) * kp_conv_depth(conv) * conv->filters;
  test->outputs = conv->images * conv->rows.output * conv->columns.output * conv->filters;
  random_values(&test->x, conv->images * conv->rows.input * conv->columns.input * conv->channels);
  conv->x[0] = (kp_conv_part){test->x.data, conv->channels};
  test->plain = malloc(weights * sizeof(float));
  for (size_t i = 0; i < weights; i++) test->plain[i] = (float)random_below(9) - 4;
  pack_filter(test);
  const float *bias = random_values(&test->bias, conv->filters);
  const float *residual = random_values(&test->residual, test->outputs);
  conv->bias = random_below(2) ? bias : NULL;
  conv->residual = random_below(2) ? residual : NULL;
  conv->y = random_values(&test->y, test->outputs);
}

/* `depth` channels and `filters` filters in each group. */
static layer new_layer(kp_conv_form form, size_t rows, size_t columns, size_t depth,
                       size_t filters) {
  static const kp_nonlinearity activations[] = {{0},
                                                {.kind = KP_RELU},
                                                {.kind = KP_RELU6},
                                                {.kind = KP_CLIP, .low = -3, .high = 5},
                                                {.kind = KP_HARD_SWISH},
                                                {.kind = KP_LEAKY_RELU, .slope = 0.25F}};
  const size_t groups = form == KP_PRODUCT ? 1 : ONE_OF(1, 1, 1, 2, 3);
  layer test = {
      .conv = {.images = ONE_OF(1, 1, 2),
               .channels = groups * depth,
               .filters = groups * filters,
               .groups = groups,
               .reads_channels_first = !random_below(3),
               .writes_channels_first = !random_below(3),
               .has_stored_form = kp_precisions[precision].storage->scheme && form != KP_PRODUCT,
               .stored_form = form,
               .activation = activations[random_below(6)]}};
  kp_conv *conv = &test.conv;
  if (form == KP_DEPTHWISE) {
    conv->channels = conv->groups = filters + 1;
    conv->filters = conv->channels * ONE_OF(1, 1, 1, 3);
  }
  conv->rows = axis_for_form(conv, form, true, rows);
  conv->columns = axis_for_form(conv, form, false, columns);
  fill_tensors(&test);
  CHECK(conv->has_stored_form || !kp_conv_methods[form].applies ||
            kp_conv_methods[form].applies(conv, form),
        "%s", kp_conv_methods[form].name);
  return test;
}

static void free_layer(layer *test) {
  const guarded buffers[] = {test->x, test->filter,   test->bias,    test->residual,
                             test->y, test->parts[0], test->parts[1]};
  for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) {
    if (buffers[i].mapping) guarded_free(buffers[i]);
  }
  free(test->plain);
}

static double activated(kp_nonlinearity activation, double x) {
  if (isnan(x)) return x;
  if (activation.kind == KP_RELU) return fmax(x, 0);
  if (activation.kind == KP_CLIP) return fmin(fmax(x, activation.low), activation.high);
  if (activation.kind == KP_RELU6) return fmin(fmax(x, 0), 6);
  if (activation.kind == KP_HARD_SWISH) return x * fmin(fmax((x / 6) + 0.5, 0), 1);
  return activation.kind == KP_LEAKY_RELU && x < 0 ? x * activation.slope : x;
}

static double expected_sum(const layer *test, size_t image, size_t row, size_t column,
                           size_t filter) {
  const kp_conv *conv = &test->conv;
  const size_t depth = kp_conv_depth(conv), width = conv->columns.input;
  const size_t area = conv->rows.input * width,
               first = filter / (conv->filters / conv->groups) * depth;
  const float *x = (const float *)test->x.data + (image * area * conv->channels),
              *w = test->plain + filter;
  double sum = conv->bias ? conv->bias[filter] : 0;
  for (size_t tap = 0; tap < kp_conv_taps(conv); tap++, w += depth * conv->filters) {
    const size_t i = (size_t)conv->rows.first + (row * conv->rows.stride) +
                     (tap / conv->columns.size * conv->rows.dilation);
    const size_t j = (size_t)conv->columns.first + (column * conv->columns.stride) +
                     (tap % conv->columns.size * conv->columns.dilation);
    if (i >= conv->rows.input || j >= width) continue;
    for (size_t c = 0, pixel = (i * width) + j; c < depth; c++) {
      const size_t at = conv->reads_channels_first ? ((first + c) * area) + pixel
                                                   : (pixel * conv->channels) + first + c;
      sum += (double)x[at] * w[c * conv->filters];
    }
  }
  return sum;
}

/* Small integers make every sum exact, but for F(4 x 4)'s roots of two and for hard-swish. In int16
 * the nearest integer is exact. int8 may be off by several times its usual error. */
static double tolerance(const kp_conv *conv, kp_conv_form form) {
  const bool has_roots = form == KP_WINOGRAD_4X4 || form == KP_WINOGRAD_1X4;
  if (precision == KP_INT16) return 0.49;
  if (precision == KP_INT8) {
    const double usual_sum = 7 * sqrt((double)(kp_conv_taps(conv) * (kp_conv_depth(conv) + 4)));
    return usual_sum * (has_roots ? 0.5 : 0.12);
  }
  return has_roots || conv->activation.kind == KP_HARD_SWISH ? 4e-3 : 0;
}

static void check_outputs(const layer *test, kp_conv_form form) {
  const kp_conv *conv = &test->conv;
  const size_t width = conv->columns.output, area = conv->rows.output * width;
  for (size_t at = 0; at < test->outputs; at++) {
    const size_t filter = (conv->writes_channels_first ? at / area : at) % conv->filters;
    const size_t pixel = (conv->writes_channels_first ? at : at / conv->filters) % area;
    const double sum =
        expected_sum(test, at / area / conv->filters, pixel / width, pixel % width, filter);
    const double want =
        activated(conv->activation, sum + (conv->residual ? conv->residual[at] : 0));
    const double got = conv->y[at];
    CHECK(got == want || (isnan(got) && isnan(want)) || fabs(got - want) < tolerance(conv, form),
          "%s, %zu x %zu x %zu to %zu filters in %zu groups: output %zu is %g, not %g",
          kp_conv_methods[form].name, conv->rows.input, conv->columns.input, conv->channels,
          conv->filters, conv->groups, at, got, want);
  }
}

/* Where the layer allows it, hands x over as two tensors. */
static void split_x(layer *test) {
  kp_conv *conv = &test->conv;
  if (conv->groups > 1 || conv->reads_channels_first || conv->channels == 1) return;
  const size_t pixels = conv->images * conv->rows.input * conv->columns.input;
  const size_t first = 1 + random_below(conv->channels - 1);
  for (size_t i = 0; i < 2; i++) {
    const size_t channels = i ? conv->channels - first : first;
    float *part = random_values(&test->parts[i], pixels * channels);
    for (size_t pixel = 0; pixel < pixels; pixel++) {
      memcpy(part + (pixel * channels),
             (float *)test->x.data + (pixel * conv->channels) + (i * first),
             channels * sizeof *part);
    }
    conv->x[i] = (kp_conv_part){part, channels};
  }
}

/* Runs the layer on one thread, and then cut for several, which must change no bit. */
static void check_layer(layer *test, kp_conv_form form) {
  if (!random_below(3)) split_x(test);
  kp_tiling tiling =
      kp_plan_tiling(&test->conv, form, ONE_OF(1, 1 << 15, 1 << 17, 1 << 20, 1 << 20));
  const size_t bytes = test->outputs * sizeof(float);
  kp_trace trace;
  CHECK(kp_convolve(&test->conv, &tiling, NULL, &trace) == KP_OK, "one thread");
  check_outputs(test, form);
  const guarded copy = guarded_new(bytes);
  const float *alone = memcpy(copy.data, test->conv.y, bytes);
  memset(test->conv.y, 0x7f, bytes);
  const kp_executor executor = {run_tasks_backwards, NULL, 2 + random_below(6)};
  if (form != KP_PRODUCT) kp_share_tiling(&test->conv, executor.threads, &tiling);
  CHECK(kp_convolve(&test->conv, &tiling, &executor, &trace) == KP_OK, "several threads");
  for (size_t at = 0; at < test->outputs; at++) {
    CHECK(alone[at] == test->conv.y[at] || (isnan(alone[at]) && isnan(test->conv.y[at])),
          "%s differs on %zu threads", kp_conv_methods[form].name, executor.threads);
  }
  guarded_free(copy);
  free_layer(test);
}

static void check_sizes(kp_conv_form form, size_t rows, size_t columns, size_t depth,
                        size_t filters) {
  layer test = new_layer(form, rows, columns, depth, filters);
  check_layer(&test, form);
}

/* Every count of pixels, tiles, channels and filters up to just past a tile, one axis at a time. */
static void check_tile_edges(kp_conv_form form) {
  const size_t per_tile = kp_is_winograd(form) ? 2 : 1;
  for (size_t size = 1; size <= 17; size++) {
    check_sizes(form, 1, size * per_tile, 2, ONE_OF(3, 16, 32, 48, 64));
    check_sizes(form, size / 2 + 1, size, 1, 2);
  }
  for (size_t filters = 1; filters <= 66; filters++) check_sizes(form, 1, 3, 2, filters);
  for (size_t depth = 1; depth <= 34; depth++) check_sizes(form, 2, 2, depth, 3);
}

static void check_special_values(kp_conv_form form) {
  layer test =
      new_layer(form, 2 + random_below(9), 2 + random_below(9), ONE_OF(3, 33), ONE_OF(5, 35));
  const kp_conv *conv = &test.conv;
  const size_t inputs = conv->images * conv->rows.input * conv->columns.input * conv->channels;
  const float specials[] = {NAN, INFINITY, -INFINITY};
  for (size_t i = 0; i < 3; i++) ((float *)test.x.data)[random_below(inputs)] = specials[i];
  check_layer(&test, form);
}

/* Around each edge of the pool kernels' vectors. A 2 x 2 pool undoes a nearest resize exactly. */
static void check_pools_and_resizes(void) {
  for (int64_t channels = 1; channels <= 115; channels++) {
    op_case resize = {.spec = "v3,op=resize,mode=nearest,scales=2x2"};
    op_case blend = {.spec = "v3,op=resize,mode=linear,scales=1x1"};
    op_case pool = {0};
    SPELL(&pool, "v3,op=pool,mode=%s,size=2x2,strides=2x2,dilations=1x1,padding=same-upper",
          random_below(2) ? "max" : "average");
    const size_t bytes = 6 * (size_t)channels * sizeof(float);
    const float *x = add_input(&resize, KP_FLOAT32, (kp_shape){4, {1, 2, 3, channels}});
    const float *large = run_case(&resize);
    memcpy(add_input(&pool, KP_FLOAT32, resize.shape), large, 4 * bytes);
    memcpy(add_input(&blend, KP_FLOAT32, resize.shapes[0]), run_case(&pool), bytes);
    CHECK(!memcmp(run_case(&blend), x, bytes), "%s on %d channels", pool.spec, (int)channels);
    free_case(&resize);
    free_case(&pool);
    free_case(&blend);
  }
}

static size_t scratch_for(kp_conv_form form, size_t side) {
  layer test = new_layer(form, 8, 8, 64, 64);
  kp_conv conv = test.conv;
  free_layer(&test);
  conv.rows.output = conv.columns.output = side;
  conv.rows.input = conv.columns.input = 8 * side;
  const kp_tiling tiling = kp_plan_tiling(&conv, form, 1 << 20);
  kp_arena needed = {0};
  kp_lay_out_scratch(&conv, &tiling, &needed);
  return needed.used;
}

static void check_form(kp_conv_form form, size_t effort) {
  check_tile_edges(form);
  for (size_t side = 100; side <= 100000; side *= 10) {
    CHECK(scratch_for(form, side) < 2 << 20, "%s on %zu rows", kp_conv_methods[form].name, side);
  }
  check_sizes(form, 5, 14, 64, 80); /* enough work for AMX */
  for (size_t i = 0; i < effort; i++) {
    if (!kp_precisions[precision].storage->scheme) check_special_values(form);
    check_sizes(form, 1 + random_below(10), 1 + random_below(20), ONE_OF(1, 3, 16, 32, 40, 70, 130),
                ONE_OF(4, 16, 24, 64, 80));
  }
}

int main(int argc, char **argv) {
  const size_t effort = argc > 1 ? strtoul(argv[1], NULL, 10) : 1;
  test_machine();
  for (kp_conv_form form = 0; form < KP_CONV_FORMS; form++) {
    const kp_precision precisions[] = {KP_F32, form % 2 ? KP_BF16 : KP_F16_WEIGHTS, KP_INT8,
                                       KP_INT16};
    for (size_t i = 0; i < (form == KP_DEPTHWISE ? 2 : 4); i++) {
      precision = precisions[i];
      check_form(form, effort);
    }
  }
  precision = KP_F32;
  check_sizes(KP_DEPTHWISE, 2, 3, 1, 1100);
  check_pools_and_resizes();
  /* Deep enough for the tile of pairs, which also reads the notes of pixels in the padding. */
  precision = KP_INT8;
  for (kp_conv_form form = 0; form < KP_CONV_FORMS; form++) {
    for (int i = 0; form != KP_DEPTHWISE && i < 3; i++) check_sizes(form, 2, 3, 144, 120);
  }
  printf("%s: convolutions agree\n", kp_isa());
  return 0;
}
