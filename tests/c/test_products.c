/* Every layout, precision, edge and epilogue of the chosen instruction set, against plain loops.
 * Small integers make every sum exact, in any order and any precision. */
#include <math.h>
#include <string.h>

#include "driver/methods.h"
#include "driver/reuse.h"
#include "formats/format.h"
#include "kernels/float/float.h"
#include "support.h"

static const kp_format FORMATS[] = {
    {.layout = KP_KN4},
    {.layout = KP_K4M4},
    {.layout = KP_KN16},
    {.layout = KP_KN16, .precision = KP_F32_FAST},
    {.layout = KP_KN16, .precision = KP_F16_WEIGHTS},
    {.layout = KP_KN16, .precision = KP_BF16_WEIGHTS},
    {.layout = KP_KN16, .precision = KP_BF16},
};
enum { FORMAT_COUNT = sizeof FORMATS / sizeof *FORMATS };
static const float UNTOUCHED = -12345;

static size_t threaded_products;

/* Each method, the family that an instruction set must have for it, and how often it ran. */
static struct {
  const kp_method *method;
  kp_family_name family;
  size_t uses;
} methods[] = {{&kp_by_plain_f32, KP_PLAIN_F32, 0},
               {&kp_by_plain_f16, KP_PLAIN_F16, 0},
               {&kp_by_plain_bf16, KP_PLAIN_BF16, 0},
               {&kp_by_sweep, KP_PLAIN_F32, 0},
               {&kp_by_twins, KP_TWINS, 0},
               {&kp_by_pairs_f32, KP_PAIRS_F32, 0},
               {&kp_by_pairs_f16, KP_PAIRS_F16, 0},
               {&kp_by_pairs_bf16, KP_PAIRS_BF16, 0},
               {&kp_by_widening_f16, KP_WIDENING_F16, 0},
               {&kp_by_widening_bf16, KP_WIDENING_BF16, 0},
               {&kp_by_winograd, KP_WINOGRAD, 0},
               {&kp_by_bf16_dot, KP_BF16_DOT, 0}};
enum { METHOD_COUNT = sizeof methods / sizeof *methods };

typedef struct {
  guarded memory;
  float *data;
  size_t size, stride, row, column; /* the last two: steps along the axes as the test sees them */
} matrix;

static matrix new_matrix(size_t rows, size_t columns, bool transposed, size_t gap, bool integers) {
  size_t lines = transposed ? columns : rows, line = transposed ? rows : columns;
  size_t stride = line + gap, size = lines && line ? (lines * stride) - gap : 0;
  guarded memory = guarded_new(size * sizeof(float));
  float *data = memory.data;
  for (size_t i = 0; i < size; i++) {
    data[i] = integers ? (float)random_below(7) - 3 : ((float)random_below(2001) / 1000) - 1;
    if (i % stride >= line) data[i] = NAN;
  }
  return (matrix){memory, data, size, stride, transposed ? 1 : stride, transposed ? stride : 1};
}

static float *at(matrix of, size_t row, size_t column) {
  return of.data + (row * of.row) + (column * of.column);
}

static void run_backwards(void *host, size_t count, kp_task task, void *arg) {
  (void)host;
  threaded_products += count > 1;
  while (count--) task(arg, count);
}

typedef struct {
  kp_format format;
  matrix x, w, y, bias, residual;
  guarded packed;
  size_t bytes;
  kp_product product;
} trial;

static trial new_trial(kp_format format, size_t m, size_t k, size_t n, bool integers) {
  format.k = k;
  format.n = n;
  bool left = format.layout == KP_K4M4, transposed = random_below(4) == 0;
  size_t y_gap = random_below(2) * 3;
  trial t = {.format = format,
             .x = new_matrix(m, k, left != transposed, random_below(2) * 5, integers),
             .w = new_matrix(k, n, left, 0, integers),
             .y = new_matrix(m, n, left, y_gap, integers),
             .bias = new_matrix(1, n, false, 0, integers),
             .residual = new_matrix(m, n, left, y_gap, integers)};
  CHECK(kp_packed_bytes(&format, &t.bytes) == KP_OK, "size");
  t.packed = guarded_new(t.bytes);
  CHECK(kp_pack(&format, t.w.data, (ptrdiff_t)t.w.stride, 1, t.packed.data, t.bytes) == KP_OK,
        "pack");
  t.product = (kp_product){.m = m,
                           .x = t.x.data,
                           .x_stride = t.x.stride,
                           .x_transposed = transposed,
                           .y = t.y.data,
                           .y_stride = t.y.stride,
                           .bias = random_below(2) ? t.bias.data : NULL,
                           .residual = random_below(2) ? t.residual.data : NULL,
                           .activation = random_below(2) ? KP_RELU : KP_NO_ACTIVATION};
  return t;
}

static void free_trial(const trial *t) {
  const guarded all[] = {t->x.memory,    t->w.memory,        t->y.memory,
                         t->bias.memory, t->residual.memory, t->packed};
  for (size_t i = 0; i < sizeof all / sizeof *all; i++) guarded_free(all[i]);
}

static const kp_method *run(trial *t, size_t threads) {
  for (size_t i = 0; i < t->y.size; i++) t->y.data[i] = UNTOUCHED;
  kp_executor executor = {run_backwards, NULL, threads};
  kp_product product = t->product;
  product.executor = &executor;
  const kp_method *ran = NULL;
  kp_status status = kp_multiply(&(kp_packed){t->format, t->packed.data, t->bytes}, &product, &ran);
  CHECK(status == KP_OK, "%s", kp_status_message(status));
  for (size_t i = 0; i < METHOD_COUNT; i++) methods[i].uses += methods[i].method == ran;
  return ran;
}

static void check_exact(kp_format format, size_t m, size_t k, size_t n) {
  trial t = new_trial(format, m, k, n, true);
  if (m && k && random_below(4) == 0) {
    *at(t.x, random_below(m), random_below(k)) = random_below(2) ? NAN : INFINITY;
    for (size_t d = 0, row = random_below(m); d < k; d++) *at(t.x, row, d) = 0;
  }
  /* Winograd's column terms are shared out between blocks of k, which rounds. */
  float slack = run(&t, 1 + random_below(5)) == &kp_by_winograd ? 1e-3F : 0;
  for (size_t i = 0; i < m; i++) {
    for (size_t j = 0; j < n; j++) {
      float want = t.product.bias ? t.bias.data[j] : 0, got = *at(t.y, i, j);
      for (size_t d = 0; d < k; d++) want += *at(t.x, i, d) * *at(t.w, d, j);
      if (t.product.residual) want += *at(t.residual, i, j);
      if (t.product.activation && want < 0) want = 0;
      CHECK(got == want || fabsf(got - want) <= slack || (isnan(got) && isnan(want)),
            "%s %s %zux%zux%zu at (%zu, %zu): %g, not %g", kp_layout_names[format.layout],
            kp_precisions[format.precision].name, m, k, n, i, j, got, want);
      *at(t.y, i, j) = UNTOUCHED;
    }
  }
  for (size_t i = 0; i < t.y.size; i++) CHECK(t.y.data[i] == UNTOUCHED, "wrote between rows");
  free_trial(&t);
}

static void check_threads_change_no_bit(kp_format format, size_t m, size_t k, size_t n) {
  trial t = new_trial(format, m, k, n, false);
  t.product.activation = (kp_activation)random_below(KP_ACTIVATIONS);
  run(&t, 1);
  size_t bytes = t.y.size * sizeof(float);
  guarded alone = guarded_new(bytes);
  memcpy(alone.data, t.y.data, bytes);
  run(&t, 2 + random_below(30));
  CHECK(memcmp(alone.data, t.y.data, bytes) == 0, "%s %s %zux%zux%zu",
        kp_layout_names[format.layout], kp_precisions[format.precision].name, m, k, n);
  guarded_free(alone);
  free_trial(&t);
}

/* Rounding is what small integers cannot show. */
static void check_error_in_norm(kp_format format, size_t m, size_t k, size_t n) {
  static const double bounds[] = {1e-6, 1e-5, 1e-3, 1e-2, 1e-2};
  trial t = new_trial(format, m, k, n, false);
  t.product.bias = t.product.residual = NULL;
  t.product.activation = KP_NO_ACTIVATION;
  run(&t, 1);
  double error = 0, norm = 0;
  for (size_t i = 0; i < m; i++) {
    for (size_t j = 0; j < n; j++) {
      double want = 0;
      for (size_t d = 0; d < k; d++) want += (double)*at(t.x, i, d) * *at(t.w, d, j);
      error += pow(*at(t.y, i, j) - want, 2);
      norm += want * want;
    }
  }
  CHECK(sqrt(error / norm) < bounds[format.precision], "%s: %g",
        kp_precisions[format.precision].name, sqrt(error / norm));
  free_trial(&t);
}

static void check_format(kp_format format, size_t effort) {
  kp_machine *machine = test_machine();
  const kp_machine real = *machine;
  for (size_t m = 0; m <= 13; m++) {
    for (size_t n = 0; n <= 35; n++) check_exact(format, m, random_below(70), n);
    for (size_t k = 0; k <= 35; k++) check_exact(format, m, k, 64 + random_below(128));
  }
  for (size_t m = 14; m <= 58; m++)
    check_exact(format, m, random_below(36), 40 + random_below(160));
  /* Weights too large for L2, which a lone tile prefetches and reads far apart. */
  machine->l2 = 65536;
  for (size_t m = 1; m <= 26; m++)
    check_exact(format, m, 150 + random_below(40), 230 + random_below(50));
  for (size_t i = 0; i < effort; i++) {
    /* Tiny caches put every kind of block edge into a small product. */
    machine->l1 = i % 2 ? real.l1 : 4096;
    machine->l2 = i % 2 ? real.l2 : 32768;
    size_t m = 1 + random_below(i % 4 < 2 ? 30 : 80), k = 240 + random_below(100);
    check_exact(format, m, k, 240 + random_below(80));
    check_exact(format, 1 + random_below(9), random_below(3000), 1 + random_below(40));
    check_exact(format, 30 + random_below(500), random_below(200), 1 + random_below(12));
    check_threads_change_no_bit(format, 30 + random_below(900), 300, 1 + random_below(12));
    check_threads_change_no_bit(format, 3 + random_below(30), 2000, 30 + random_below(120));
    check_error_in_norm(format, 16 + random_below(4), 256 + random_below(50), 257);
    check_threads_change_no_bit(format, m, k, 1 + random_below(400));
    check_threads_change_no_bit(format, 1 + random_below(12), 700, 100 + random_below(300));
  }
  *machine = real;
}

/* A short cycle of weights is recognized, and a long one is not taken for a short one. */
static void check_reuse_distances(void) {
  static const char weights[100];
  for (size_t round = 0; round < 3; round++) {
    for (size_t i = 0; i < 3; i++) {
      const size_t distance = kp_reuse_distance(weights + i, 10 << i);
      CHECK(distance == (round ? 70 : SIZE_MAX), "round %zu, weight %zu: %zu", round, i, distance);
    }
  }
  for (size_t i = 3; i < 2 * sizeof weights; i++) {
    const size_t distance = kp_reuse_distance(weights + (i % sizeof weights), 1);
    CHECK(distance >= sizeof weights, "weight %zu: %zu", i, distance);
  }
}

int main(int argc, char **argv) {
  check_reuse_distances();
  CHECK(argc == 2, "usage: test_products EFFORT");
  kp_machine *machine = test_machine();
  for (size_t i = 0; i < FORMAT_COUNT; i++) check_format(FORMATS[i], strtoul(argv[1], NULL, 10));
  /* As on Intel without AMX, and then as on a CPU whose plain tile takes every wide panel. */
  machine->features &= ~(unsigned)KP_AMX;
  machine->tuning.winograd_pays = machine->tuning.bf16_dot_pays = false;
  check_format((kp_format){.layout = KP_KN16, .precision = KP_F32_FAST}, 2);
  machine->tuning.wide_pairs_pay = false;
  check_format((kp_format){.layout = KP_KN16, .precision = KP_F16_WEIGHTS}, 2);
  for (size_t i = 0; i < METHOD_COUNT; i++) {
    const kp_tile_family *family = KP_BEST(machine, kp_float)->families[methods[i].family];
    CHECK((family && kp_has(machine, family->needs)) == (methods[i].uses > 0), "%s",
          methods[i].method->name);
  }
  CHECK(threaded_products > 0, "no product was split");
  printf("%s: products ok%s\n", kp_isa(),
         methods[METHOD_COUNT - 1].uses ? ", bf16 dot included" : "");
  return 0;
}
