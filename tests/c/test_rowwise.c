/* Norms, gates and rotary positions against their formulas, at every size up to a few vectors. */
#include "op_support.h"

static void check_norm(int64_t size, int64_t rows) {
  const bool centered = random_below(2), has_residual = random_below(2);
  const bool has_scale = random_below(2), has_bias = random_below(2);
  const int64_t residual_rows = random_below(2) ? rows : 1;
  op_case c = {0};
  SPELL(&c, "v3,op=norm,size=%d,epsilon=%08x%s%s%s%s", (int)size, bits_of(0.125F),
        centered ? ",centered" : "", has_residual ? ",residual" : "", has_scale ? ",scale" : "",
        has_bias ? ",bias" : "");
  float *x = add_input(&c, KP_FLOAT32, (kp_shape){2, {rows, size}});
  const float *residual =
      has_residual ? add_input(&c, KP_FLOAT32, (kp_shape){3, {1, residual_rows, size}}) : NULL;
  const float *scale = has_scale ? add_input(&c, KP_FLOAT32, (kp_shape){1, {size}}) : NULL;
  const float *bias = has_bias ? add_input(&c, KP_FLOAT32, (kp_shape){1, {size}}) : NULL;
  for (int64_t i = 0; i < size; i++) x[i] += 1000; /* where a one-pass variance would cancel */
  x[(2 * size) - 1] = NAN;
  const float *y = run_case(&c);
  for (int64_t row = 0; row < rows; row++, x += size, y += size) {
    const float *addend = residual ? residual + (row % residual_rows * size) : NULL;
    double mean = 0, variance = 0;
    for (int64_t i = 0; i < size; i++) mean += x[i] += addend ? addend[i] : 0;
    mean = centered ? mean / (double)size : 0;
    for (int64_t i = 0; i < size; i++) variance += (x[i] - mean) * (x[i] - mean) / (double)size;
    for (int64_t i = 0; i < size; i++) {
      const double scaled = (x[i] - mean) / sqrt(variance + 0.125) * (scale ? scale[i] : 1);
      CHECK(is_close(y[i], scaled + (bias ? bias[i] : 0), row ? 2e-6 : 3e-4), "%s: row %d", c.spec,
            (int)row);
    }
  }
  free_case(&c);
}

static void check_gate(int64_t size, int64_t rows) {
  const bool swapped = random_below(2), is_silu = random_below(2);
  op_case c = {0};
  SPELL(&c, "v3,op=gate,size=%d%s,activation=%s", (int)size, swapped ? ",swapped" : "",
        is_silu ? "silu" : "relu");
  const float *x = add_input(&c, KP_FLOAT32, (kp_shape){2, {rows, 2 * size}});
  const float *y = run_case(&c);
  for (int64_t i = 0; i < rows * size; i++) {
    const float *first = x + (i / size * 2 * size) + (i % size);
    const double a = first[swapped ? size : 0], b = first[swapped ? 0 : size];
    CHECK(is_close(y[i], (is_silu ? a / (1 + exp(-a)) : fmax(a, 0)) * b, 1e-6), "%s", c.spec);
  }
  free_case(&c);
}

static void check_rotary(int64_t half, int64_t length) {
  const int64_t heads = 3, rotated = 2 * half, size = rotated + (int64_t)random_below(3);
  const int64_t width = 2 + (heads * size);
  const bool interleaved = random_below(2);
  op_case c = {0};
  SPELL(&c, "v3,op=rotary,heads=3,size=%d,rotated=%d,x=blw:0:2:%d%s", (int)size, (int)rotated,
        (int)size, interleaved ? ",interleaved" : "");
  const float *x = add_input(&c, KP_FLOAT32, (kp_shape){3, {2, length, width}});
  const float *cosines = add_input(&c, KP_FLOAT32, (kp_shape){4, {2, 1, length, rotated}});
  const float *sines = add_input(&c, KP_FLOAT32, (kp_shape){2, {length, rotated}});
  const float *y = run_case(&c);
  for (int64_t row = 0; row < 2 * heads * length; row++, y += size) {
    const int64_t position = row % length, token = (row / length / heads * length) + position;
    const float *head = x + (token * width) + 2 + (row / length % heads * size);
    for (int64_t i = 0; i < size; i++) {
      float expected = head[i];
      if (i < rotated) {
        const int64_t partner = interleaved ? i ^ 1 : (i + half) % rotated;
        expected =
            (head[i] * cosines[(token * rotated) + i]) +
            ((partner > i ? -head[partner] : head[partner]) * sines[(position * rotated) + i]);
      }
      CHECK(y[i] == expected, "%s: feature %d", c.spec, (int)i);
    }
  }
  free_case(&c);
}

int main(void) {
  test_machine();
  for (int64_t size = 1; size <= 150; size++) {
    const int64_t rows = size == 131 ? 700 : 3; /* enough, once, for several tasks */
    check_norm(size, rows);
    check_gate(size, rows);
    check_rotary(1 + (size % 34), rows);
  }
  printf("%s: norms, gates and rotations\n", kp_isa());
  return 0;
}
