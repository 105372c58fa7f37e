/* Transposed convolutions against their definition, with each tensor next to a guard page.
 * Usage: test_conv_transposed EFFORT */
#include "driver/conv/spread.h"
#include "op_support.h"

typedef struct {
  size_t images, groups, depth, width; /* a group's channels in x, and in y */
  kp_axis axes[2];
  size_t crops[4], added[2];
  bool reads_first, writes_first;
} layer;

static size_t place(size_t image, size_t pixel, size_t channel, size_t pixels, size_t channels,
                    bool channels_first) {
  return (image * pixels * channels) +
         (channels_first ? (channel * pixels) + pixel : (pixel * channels) + channel);
}

static layer random_layer(size_t rows, size_t columns, size_t groups, size_t depth, size_t width) {
  static const size_t strides[] = {1, 2, 2, 2, 3, 5}, dilations[] = {1, 1, 1, 2, 3};
  layer test = {.images = 1 + random_below(3), .groups = groups, .depth = depth, .width = width};
  test.reads_first = random_below(2);
  test.writes_first = random_below(2);
  for (size_t i = 0; i < 2; i++) {
    kp_axis *axis = &test.axes[i];
    axis->input = i ? columns : rows;
    axis->size = 1 + random_below(4);
    axis->stride = ANY_OF(strides);
    axis->dilation = ANY_OF(dilations);
    test.added[i] = random_below(axis->stride + 1);
    const size_t whole = ((axis->input - 1) * axis->stride) + kp_extent(axis) + test.added[i];
    test.crops[i] = random_below(kp_min(whole, 7));
    test.crops[2 + i] = random_below(kp_min(whole - test.crops[i], 7));
    axis->output = whole - test.crops[i] - test.crops[2 + i];
  }
  return test;
}

/* Adds the products of one pixel of x and one tap to the output that they reach, if there is one.
 */
static void add_products(const layer *test, const float *x, const float *w, size_t image,
                         size_t pixel, size_t tap, float *y) {
  const kp_axis *rows = test->axes, *columns = rows + 1;
  const size_t row = (pixel / columns->input * rows->stride) +
                     (tap / columns->size * rows->dilation) - test->crops[0];
  const size_t column = (pixel % columns->input * columns->stride) +
                        (tap % columns->size * columns->dilation) - test->crops[1];
  if (row >= rows->output || column >= columns->output) return;
  const size_t taps = rows->size * columns->size, filters = test->groups * test->width;
  for (size_t filter = 0; filter < filters; filter++) {
    const size_t group = filter / test->width;
    const float *weight = w + (((group * taps) + tap) * test->width) + (filter % test->width);
    float *sum = y + place(image, (row * columns->output) + column, filter,
                           rows->output * columns->output, filters, test->writes_first);
    for (size_t c = 0; c < test->depth; c++, weight += taps * filters) {
      *sum +=
          *weight * x[place(image, pixel, (group * test->depth) + c, rows->input * columns->input,
                            test->groups * test->depth, test->reads_first)];
    }
  }
}

static kp_shape image_shape(size_t images, size_t rows, size_t columns, size_t channels,
                            bool channels_first) {
  const int64_t n = (int64_t)images, h = (int64_t)rows, w = (int64_t)columns, c = (int64_t)channels;
  return channels_first ? (kp_shape){4, {n, c, h, w}} : (kp_shape){4, {n, h, w, c}};
}

static void spell(op_case *c, const layer *test) {
  const kp_axis *rows = test->axes, *columns = rows + 1;
  SPELL(c, "v4,op=conv,size=%zux%zu,strides=%zux%zu,dilations=%zux%zu", rows->size, columns->size,
        rows->stride, columns->stride, rows->dilation, columns->dilation);
  SPELL(c, ",padding=%zux%zux%zux%zu", test->crops[0], test->crops[1], test->crops[2],
        test->crops[3]);
  SPELL(c, ",channels=%zu,filters=%zu,groups=%zu,precision=f32%s%s", test->groups * test->depth,
        test->groups * test->width, test->groups, test->reads_first ? ",reads-channels-first" : "",
        test->writes_first ? ",writes-channels-first" : "");
  SPELL(c, ",bias,residual,activation=leaky-relu,slope=3e800000,transposed,output-padding=%zux%zu",
        test->added[0], test->added[1]);
}

static void check_layer(layer test) {
  const kp_axis *rows = test.axes, *columns = rows + 1;
  const size_t taps = rows->size * columns->size, filters = test.groups * test.width;
  const size_t area = rows->output * columns->output, outputs = test.images * area * filters;
  const kp_format format = {KP_KN16, KP_F32, test.depth, taps * filters};
  const size_t weights = format.k * format.n;
  op_case c = {0}, plain = {0};
  spell(&c, &test);
  const float *x = add_input(&c, KP_FLOAT32,
                             image_shape(test.images, rows->input, columns->input,
                                         test.groups * test.depth, test.reads_first));
  const float *w = add_input(&plain, KP_FLOAT32, (kp_shape){1, {(int64_t)weights}});
  void *packed = add_input(&c, KP_FLOAT32, plain.shapes[0]);
  CHECK(kp_pack(&format, w, (ptrdiff_t)format.n, 1, packed, weights * sizeof *w) == KP_OK, "pack");
  const float *bias = add_input(&c, KP_FLOAT32, (kp_shape){1, {(int64_t)filters}});
  float *residual = add_input(
      &c, KP_FLOAT32,
      image_shape(test.images, rows->output, columns->output, filters, test.writes_first));
  const float *y = run_case(&c);
  float *sums = residual; /* which the op no longer needs */
  for (size_t image = 0; image < test.images; image++) {
    for (size_t i = 0; i < rows->input * columns->input * taps; i++) {
      add_products(&test, x, w, image, i / taps, i % taps, sums);
    }
  }
  for (size_t at = 0; at < outputs; at++) {
    const float sum = sums[at] + bias[(test.writes_first ? at / area : at) % filters];
    CHECK(y[at] == (sum < 0 ? sum / 4 : sum), "%s: output %zu is wrong", c.spec, at);
  }
  guarded_free(plain.buffers[0]);
  free_case(&c);
}

int main(int argc, char **argv) {
  const size_t effort = argc > 1 ? strtoul(argv[1], NULL, 10) : 1;
  kp_machine *machine = test_machine();
  for (size_t width = 1; width <= 82; width++) { /* around each edge of the sums' vectors */
    check_layer(random_layer(2, 4, 1 + random_below(2), 2, width));
    check_layer(random_layer(2, 4, width, 1, 1));
  }
  machine->l2 = 4096; /* so that small layers have several tiles */
  for (size_t i = 0; i < 6 * effort; i++) {
    const size_t rows = i % 3 ? 1 + random_below(45) : 1, groups = 1 + random_below(2);
    check_layer(random_layer(rows, 1 + random_below(rows > 1 ? 45 : 500), groups,
                             1 + random_below(2), 1 + random_below(3)));
  }
  printf("%s: transposed convolutions agree\n", kp_isa());
  return 0;
}
