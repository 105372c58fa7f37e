/* Formulas, moments and resampling against plain loops, at and around each block's edges. */
#include "op_support.h"

static void check_sine(void) {
  enum { COUNT = 20011 };
  op_case c = {0};
  SPELL(&c, "v4,op=formula,operands=1,steps=sin:0");
  float *x = add_input(&c, KP_FLOAT32, (kp_shape){1, {COUNT}});
  for (size_t i = 0; i < COUNT; i++) {
    /* Floats of every size, NaNs too, and then those that are nearest to a zero of the sine. */
    const uint32_t bits = kp_scramble((uint32_t)i);
    memcpy(&x[i], &bits, sizeof bits);
    if (i % 3 == 1) x[i] = (float)(M_PI * (double)i);
    if (i % 3 == 2) x[i] = ((float)i - 9000) / 701;
  }
  x[0] = INFINITY;
  const float *y = run_case(&c);
  for (size_t i = 0; i < COUNT; i++) {
    const double expected = sin((double)x[i]);
    CHECK(isnan(expected) ? isnan(y[i]) : fabs(y[i] - expected) <= 3e-7 * fabs(expected),
          "sin(%g) is not %g", x[i], y[i]);
  }
  free_case(&c);
}

/* Each of three inputs lacks some of the output's axes. The values make every step exact. */
static void check_formula(int64_t columns) {
  const int64_t sizes[] = {2, 1 + (int64_t)random_below(3), 1 + (int64_t)random_below(70), columns};
  op_case c = {0};
  SPELL(&c, "v4,op=formula,operands=3,steps=mul:0:1+sub:3:2+leaky-relu:4:%08x", bits_of(0.5F));
  SPELL(&c, "+relu6:3+prelu:5:2+add:7:6+div:8:1");
  const float *x[3];
  for (size_t i = 0; i < 3; i++) {
    kp_shape shape = {.rank = random_below(3) ? 4 : random_below(4)};
    for (size_t axis = 0; axis < shape.rank; axis++) {
      shape.dims[axis] = random_below(3) ? sizes[4 - shape.rank + axis] : 1;
    }
    x[i] = add_input(&c, KP_FLOAT32, shape.rank ? shape : (kp_shape){1, {1}});
  }
  const float *y = run_case(&c);
  for (size_t at = 0; at < kp_values(kp_axes_of(&c.shape)); at++) {
    float v[3];
    for (size_t i = 0; i < 3; i++) {
      v[i] = x[i][kp_source_index(kp_axes_of(&c.shapes[i]), kp_axes_of(&c.shape), at)];
    }
    const float product = v[0] * v[1], less = product - v[2];
    const float sum = (less < 0 ? less * 0.5F * v[2] : less) + fmaxf(product, 0);
    CHECK(v[1] == 0 ? !isfinite(y[at]) : y[at] == sum / v[1], "%s: value %d", c.spec, (int)at);
  }
  free_case(&c);
}

static void check_moments(int64_t groups, int64_t width, int64_t pixels) {
  const int64_t channels = groups * width;
  op_case c = {0};
  SPELL(&c, "v4,op=moments,channels=%d,groups=%d", (int)channels, (int)groups);
  float *x = add_input(&c, KP_FLOAT32, (kp_shape){3, {3, pixels, channels}});
  for (int64_t i = 0; i < pixels * channels; i++) x[i] += 100; /* where squares would cancel */
  x[pixels * channels] = NAN;
  const float *y = run_case(&c);
  for (int64_t i = 0; i < 3 * channels; i++) {
    const int64_t image = i / channels, channel = i % channels, count = pixels * width;
    const float *first = x + (image * pixels * channels) + (channel / width * width);
    double mean = 0, variance = 0;
    for (int64_t j = 0; j < count; j++) mean += first[(j / width * channels) + (j % width)];
    mean /= (double)count;
    for (int64_t j = 0; j < count; j++) {
      const double distance = first[(j / width * channels) + (j % width)] - mean;
      variance += distance * distance / (double)count;
    }
    const float *got = y + (2 * image * channels) + channel;
    CHECK(is_close(got[0], mean, 1e-6) && is_close(got[channels], variance, image ? 1e-6 : 2e-5),
          "%s: %d pixels", c.spec, (int)pixels);
  }
  free_case(&c);
}

/* Halving the steps between pixels keeps every position and every blend exact. */
static void check_resample(int64_t columns, int64_t channels) {
  const bool is_linear = random_below(2);
  op_case c = {0};
  SPELL(&c, "v4,op=resample,axes=2,mode=%s,mapping=asymmetric", is_linear ? "linear" : "ceil");
  const float *x = add_input(&c, KP_FLOAT32, (kp_shape){4, {2, 3, columns, channels}});
  add_input(&c, KP_FLOAT32, (kp_shape){4, {0, 0, 6, 2 * columns}});
  const float *y = run_case(&c);
  for (int64_t i = 0; i < 24 * columns * channels; i++) {
    const int64_t column = i / channels % (2 * columns), line = i / channels / (2 * columns);
    float expected = 0;
    for (int64_t corner = is_linear ? 0 : 3; corner < 4; corner++) {
      const size_t down = kp_min((size_t)((line % 6) + (corner / 2)) / 2, 2);
      const size_t across = kp_min((size_t)(column + (corner % 2)) / 2, (size_t)columns - 1);
      const int64_t pixel = (((line / 6 * 3) + (int64_t)down) * columns) + (int64_t)across;
      expected += x[(pixel * channels) + (i % channels)] / (is_linear ? 4.0F : 1.0F);
    }
    CHECK(y[i] == expected, "%s: value %d", c.spec, (int)i);
  }
  free_case(&c);
}

int main(void) {
  static const int64_t widths[] = {1, 3, 8, 15, 16, 17, 127, 129, 256, 257, 511, 512, 513, 1100};
  test_machine();
  check_sine();
  for (size_t i = 0; i < sizeof widths / sizeof *widths; i++) {
    for (int round = 0; round < 8; round++) check_formula(widths[i]);
    check_moments(widths[i], 1, 1 + (int64_t)random_below(200));
    check_moments(2, 1 + (int64_t)i, 1 + (int64_t)i);
    check_resample(widths[i], 1 + (int64_t)random_below(20));
    check_resample(2, widths[i]);
  }
  check_moments(5, 3, 20003); /* in several parts */
  printf("%s: formulas, moments and resampling\n", kp_isa());
  return 0;
}
