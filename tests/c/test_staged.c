/* Every integer and AMX method that this CPU has, at every edge, between guard pages. */
#include <math.h>
#include <string.h>

#include "driver/methods.h"
#include "formats/half.h"
#include "kernels/staged.h"
#include "op_support.h"

static const float UNTOUCHED = -12345;

typedef struct {
  kp_problem problem;
  size_t y_size;
  guarded x, w, packed, bias, residual, y;
} trial;

static guarded random_floats(size_t count) {
  guarded memory = guarded_new(count * sizeof(float));
  for (size_t i = 0; i < count; i++)
    ((float *)memory.data)[i] = ((float)random_below(2001) / 1000) - 1;
  return memory;
}

static float *x_at(const trial *t, size_t row, size_t k) {
  return (float *)t->x.data + (row * t->problem.x_row) + (k * t->problem.x_depth);
}

static trial new_trial(kp_precision precision, size_t m, size_t k, size_t n) {
  const kp_format format = {KP_KN16, precision, k, n};
  const bool transposed = random_below(4) == 0;
  const size_t y_row = n + (random_below(2) * 3), y_size = ((m - 1) * y_row) + n;
  size_t bytes = 0;
  CHECK(kp_packed_bytes(&format, &bytes) == KP_OK, "size");
  trial t = {.y_size = y_size,
             .x = random_floats(m * k),
             .w = random_floats(k * n),
             .packed = guarded_new(bytes),
             .bias = random_floats(n),
             .residual = random_floats(y_size),
             .y = random_floats(y_size)};
  CHECK(kp_pack(&format, t.w.data, (ptrdiff_t)n, 1, t.packed.data, bytes) == KP_OK, "pack");
  t.problem =
      (kp_problem){.format = format,
                   .w = t.packed.data,
                   .m = m,
                   .x = t.x.data,
                   .x_row = transposed ? 1 : k,
                   .x_depth = transposed ? m : 1,
                   .output = {.y = t.y.data,
                              .stride = y_row,
                              .bias = random_below(2) ? t.bias.data : NULL,
                              .addend = random_below(2) ? t.residual.data : NULL,
                              .activation.kind = random_below(2) ? KP_RELU : KP_NO_ACTIVATION},
                   .y_column = 1};
  return t;
}

static void free_trial(const trial *t) {
  const guarded all[] = {t->x, t->w, t->packed, t->bias, t->residual, t->y};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) guarded_free(all[i]);
}

static void run(const kp_method *method, const trial *t, size_t threads) {
  for (size_t i = 0; i < t->y_size; i++) t->problem.output.y[i] = UNTOUCHED;
  const kp_executor executor = {run_tasks_backwards, NULL, threads};
  CHECK(method->run(method, &t->problem, &executor) == KP_OK, "%s", method->name);
}

static void check_row(const kp_method *method, const trial *t, size_t row) {
  const kp_problem *p = &t->problem;
  const size_t k = p->format.k, n = p->format.n;
  const bool is_bf16 = p->format.precision == KP_BF16;
  const bool is_integer = p->format.precision == KP_INT8 || p->format.precision == KP_INT16;
  static const double shares[] = {
      [KP_F32_FAST] = 2e-5, [KP_BF16] = 1e-5, [KP_INT8] = 5e-2, [KP_INT16] = 2e-3};
  const double share = shares[p->format.precision];
  double squares = 0;
  for (size_t d = 0; d < k; d++) squares += pow(*x_at(t, row, d), 2);
  for (size_t j = 0; j < n; j++) {
    double want = 0;
    for (size_t d = 0; d < k; d++) {
      const float x = *x_at(t, row, d), w = ((float *)t->w.data)[(d * n) + j];
      want += is_bf16 ? (double)kp_widen_bf16(kp_narrow_bf16(x)) * kp_widen_bf16(kp_narrow_bf16(w))
                      : (double)x * w;
    }
    float addends = p->output.bias ? p->output.bias[j] : 0;
    if (p->output.addend) addends += p->output.addend[(row * p->output.stride) + j];
    want = p->output.activation.kind && want + addends < 0 ? 0 : want + addends;
    const float got = p->output.y[(row * p->output.stride) + j];
    const double slack = squares == 0 ? 0 : (share * sqrt(squares)) + 1e-6;
    const bool is_lost_alike = isnan(want) ? isnan(got) : got == want;
    const bool is_lost = is_integer ? !isfinite(got) : is_lost_alike;
    CHECK(isfinite(squares) ? fabs(got - want) <= slack : is_lost,
          "%s%s %zux%zux%zu at (%zu, %zu): %g, not %g", method->name, method->arithmetic, p->m, k,
          n, row, j, got, want);
  }
  for (size_t j = n; row + 1 < p->m && j < p->output.stride; j++) {
    CHECK(p->output.y[(row * p->output.stride) + j] == UNTOUCHED, "wrote between rows");
  }
}

static bool same_bits(const float *a, const float *b, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (kp_bits_of(a[i]) != kp_bits_of(b[i]) && !(isnan(a[i]) && isnan(b[i]))) return false;
  }
  return true;
}

static void check(const kp_method *method, kp_precision precision, size_t m, size_t k, size_t n) {
  /* AMX reads a short last block whole, so it is not chosen for the very smallest weights. */
  const kp_problem tall = {.format = {KP_KN16, precision, k, n}, .m = 1 << 20};
  const bool is_picky = precision == KP_INT8 && (method->needs & KP_AMX) && method->suits;
  if (is_picky && !method->suits(method, kp_this_machine(), &tall)) n += 128;
  trial t = new_trial(precision, m, k, n);
  const float scales[] = {0, 1e-30F, 1e30F};
  const float scale = scales[random_below(3)];
  for (size_t d = 0, row = random_below(m); d < k; d++) *x_at(&t, row, d) *= scale;
  if (k && random_below(4) == 0)
    *x_at(&t, random_below(m), random_below(k)) = random_below(2) ? NAN : INFINITY;
  run(method, &t, 1);
  for (size_t row = 0; row < m; row++) check_row(method, &t, row);

  t.problem.output.activation.kind = (unsigned)random_below(KP_LEAKY_RELU + 1);
  run(method, &t, 1);
  guarded first = guarded_new(t.y_size * sizeof(float));
  memcpy(first.data, t.y.data, t.y_size * sizeof(float));
  run(precision == KP_INT8 ? &kp_by_int8_portable : method, &t, 1 + random_below(9));
  CHECK(same_bits(first.data, t.y.data, t.y_size), "%s%s %zux%zux%zu", method->name,
        method->arithmetic, m, k, n);
  t.problem.m = 1;
  run(method, &t, 1);
  CHECK(same_bits(first.data, t.y.data, n), "%s: the first row alone", method->name);
  guarded_free(first);
  free_trial(&t);
}

/* At the limits of a byte, two products overflow 16 bits. */
static int random_integer(bool is_at_limits) {
  const int limits[] = {127, -127, 64, 65, -64, -65, 1, 2, -1, -2};
  return is_at_limits ? limits[random_below(random_below(2) ? 2 : 10)] : (int)random_below(9) - 4;
}

/* Stages rows of integers exactly: a rotating scheme gets what its rotation turns into them.
 * Each row's first value is the largest that the scheme has, which makes its scale about 1. */
static void fill_rows(const kp_quantization *scheme, size_t count, size_t depth, int *values,
                      float *x) {
  for (size_t i = 0; i < count * depth; i++) {
    const size_t row = i / depth;
    values[i] =
        i % depth ? random_integer(scheme->bytes == 1 && row % 2) : (int)lroundf(scheme->peak);
    if (scheme->bytes == 1 && row == 1) values[i] = 127;
  }
  for (size_t i = 0; i < count * depth; i++) {
    const size_t place = i % KP_ROTATED;
    x[i] = scheme->rotates ? 0 : (float)values[i];
    for (size_t j = 0; scheme->rotates && j < KP_ROTATED; j++) {
      x[i] +=
          (float)values[i - place + j] * (__builtin_parityl(place & j) ? -1.F : 1.F) / KP_ROTATED;
    }
  }
}

/* The accumulate stage as a convolution would use it: rows picked in any order, with the caller's
 * own scales and panels, and each tap's product added into one tile. The sums are exact. */
static void check_taps(const kp_method *method, kp_precision precision) {
  enum { STAGED = 40, MOST_PICKED = 70, TAPS = 3, DEPTH = 128, COLUMNS = 80 };
  const kp_staged_kernels *kernels = method->kernels;
  const kp_quantization *scheme = kp_precisions[precision].storage->scheme;
  const size_t count = 1 + random_below(MOST_PICKED), columns = 1 + random_below(COLUMNS);
  const size_t column_bytes = (size_t)TAPS * DEPTH * scheme->bytes, group = 4 / scheme->bytes;
  const guarded all[] = {
      guarded_new((STAGED + kernels->tile_rows) * kp_staged_stride(kernels, DEPTH)),
      guarded_new(DEPTH * kernels->scratch_bytes), guarded_new(COLUMNS * column_bytes),
      guarded_new(count * columns * sizeof(float))};
  static int values[STAGED * DEPTH];
  static float x[STAGED * DEPTH];
  float ones[DEPTH], row_scales[MOST_PICKED], scales[COLUMNS], *y = all[3].data;
  char *staged[STAGED], *picked[MOST_PICKED];
  for (size_t k = 0; k < DEPTH; k++) ones[k] = 1;
  fill_rows(scheme, STAGED, DEPTH, values, x);
  kp_place_rows(kernels, STAGED, DEPTH, all[0].data, staged);
  int32_t sums[COLUMNS];
  kp_staged_work work = {.x = {STAGED, staged, row_scales, x, DEPTH, DEPTH, NULL},
                         .factors = ones,
                         .w = {all[2].data, column_bytes, 0, DEPTH, columns, scales, sums, true},
                         .scratch = all[1].data};
  kernels->stage(&work);

  double want[MOST_PICKED][COLUMNS] = {{0}};
  for (size_t tap = 0; tap < TAPS; tap++) {
    size_t rows[MOST_PICKED];
    for (size_t i = 0; i < count; i++) {
      rows[i] = tap ? random_below(STAGED) : i % STAGED;
      picked[i] = staged[rows[i]];
      row_scales[i] = random_below(2) ? 1 : 2;
    }
    for (size_t j = 0; j < COLUMNS; j++) {
      scales[j] = random_below(2) ? 1 : 0.5F;
      sums[j] = 0;
      for (size_t k = 0, feature = tap * DEPTH; k < DEPTH; k++, feature++) {
        const int weight = random_integer(scheme->bytes == 1 && j % 2);
        const size_t at = (j / 16 * 16 * TAPS * DEPTH) + (feature / group * group * 16) +
                          (j % 16 * group) + (feature % group);
        memcpy((char *)all[2].data + (at * scheme->bytes), &weight, scheme->bytes);
        sums[j] += weight;
        for (size_t i = 0; i < count; i++) {
          want[i][j] += (double)values[(rows[i] * DEPTH) + k] * weight * row_scales[i] * scales[j];
        }
      }
    }
    work.x = (kp_staged_rows){.count = count, .at = picked, .scales = row_scales};
    work.w.first = tap * DEPTH;
    work.output = kp_output_of_pass((kp_output){.y = y, .stride = columns}, tap == 0, false);
    kernels->accumulate(&work);
  }
  for (size_t i = 0; i < count * columns; i++) {
    CHECK(y[i] == want[i / columns][i % columns], "%s%s, output %zu of %zux%zu: %g, not %g",
          method->name, method->arithmetic, i, count, columns, y[i],
          want[i / columns][i % columns]);
  }
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) guarded_free(all[i]);
}

static void check_method(const kp_method *method, kp_precision precision, size_t effort) {
  kp_machine *machine = test_machine();
  const size_t l2 = machine->l2;
  for (size_t m = 1; m <= 34; m++)
    check(method, precision, m, random_below(70), 1 + random_below(130));
  for (size_t n = 1; n <= 66; n++)
    check(method, precision, 1 + random_below(7), random_below(40), n);
  for (size_t k = 0; k <= 130; k++)
    check(method, precision, 1 + random_below(3), k, 1 + random_below(20));
  for (size_t i = 0; i < effort; i++) {
    machine->l2 = i % 2 ? l2 : 16384; /* which puts every edge of a block into a small product */
    check(method, precision, 1 + random_below(100), 65 + random_below(150), 1 + random_below(300));
    check(method, precision, 1 + random_below(7),
          KP_MOST_SEGMENT - 2 + random_below(i % 2 ? 5 : 6000), 1 + random_below(35));
  }
  machine->l2 = l2;
  check(method, precision, 1 + random_below(7), 20, 1000 + random_below(100)); /* several spans */
  for (size_t i = 0; kp_precisions[precision].storage->scheme && i < 2 * effort; i++)
    check_taps(method, precision);
  printf(", %s%s", method->name, method->arithmetic);
}

/* The error in norm, with no bias to hide a tiny row's behind. */
static void check_split_error(const kp_method *method, float scale) {
  enum { M = 3, K = 1000, N = 45 };
  trial t = new_trial(KP_F32_FAST, M, K, N);
  t.problem.output.bias = t.problem.output.addend = NULL;
  t.problem.output.activation.kind = KP_NO_ACTIVATION;
  for (size_t i = 0; i < (size_t)M * K; i++) ((float *)t.x.data)[i] *= scale;
  run(method, &t, 1);
  double error = 0, norm = 0;
  for (size_t i = 0; i < (size_t)M * N; i++) {
    double want = 0;
    for (size_t d = 0; d < K; d++) {
      want += (double)*x_at(&t, i / N, d) * ((float *)t.w.data)[(d * N) + (i % N)];
    }
    error += pow(t.problem.output.y[(i / N * t.problem.output.stride) + (i % N)] - want, 2);
    norm += want * want;
  }
  CHECK(sqrt(error / norm) < 1e-5, "rows of size %g: %g", scale, sqrt(error / norm));
  free_trial(&t);
}

int main(int argc, char **argv) {
  CHECK(argc == 2, "usage: test_staged EFFORT");
  const kp_machine *machine = test_machine();
  printf("%s: ok", machine->isa);
  const kp_precision precisions[] = {KP_INT8, KP_INT16, KP_BF16, KP_F32_FAST};
  for (size_t i = 0; i < sizeof precisions / sizeof *precisions; i++) {
    for (const kp_method *const *each = kp_precisions[precisions[i]].methods; *each; each++) {
      const kp_method *method = *each;
      if (method->run != kp_by_int8_portable.run || !kp_has(machine, method->needs)) continue;
      const kp_problem large = {.format = {KP_KN16, precisions[i], 512, 512}, .m = 512};
      if (method->suits && !method->suits(method, machine, &large)) continue;
      check_method(method, precisions[i], strtoul(argv[1], NULL, 10));
      for (int power = -126; precisions[i] == KP_F32_FAST && power <= 120; power += 6) {
        check_split_error(method, ldexpf(1, power));
      }
    }
  }
  puts("");
  return 0;
}
