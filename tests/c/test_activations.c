/* Each activation against double precision, on every STEP-th float from -inf to NaN. */
#include <math.h>

#include "formats/half.h"
#include "kernels/basic/basic.h"
#include "support.h"

enum { BATCH = 1021 };

static const double MOST_ULPS[KP_ACTIVATIONS] = {
    [KP_GELU] = 8, [KP_GELU_TANH] = 4, [KP_SIGMOID] = 3, [KP_TANH] = 3, [KP_SILU] = 4};
/* Results below this may come out as zero. */
static const double TINY = 1e-35;

static double reference(kp_activation activation, double x) {
  switch (activation) {
    case KP_RELU:
      return x < 0 ? 0 : x;
    case KP_GELU:
      return 0.5 * x * erfc(-x * M_SQRT1_2);
    case KP_GELU_TANH:
      return x / (1 + exp(-2 * sqrt(M_2_PI) * (x + (0.044715 * x * x * x))));
    case KP_SIGMOID:
      return 1 / (1 + exp(-x));
    case KP_TANH:
      return tanh(x);
    default:
      return x / (1 + exp(-x));
  }
}

static double ulps(float got, double want) {
  if (!isfinite(want)) return got == want || (isnan(got) && isnan(want)) ? 0 : INFINITY;
  if (fabs(want) < TINY) return fabs(got - want) <= TINY ? 0 : INFINITY;
  return isnan(got) ? INFINITY : fabs(got - want) / ldexp(1, ilogb(want) - 23);
}

static double worst_of(kp_activation activation, const float *x, size_t count) {
  guarded memory = guarded_new(count * sizeof *x);
  float *y = memcpy(memory.data, x, count * sizeof *x);
  kp_basic()->activate((kp_nonlinearity){.kind = activation}, y, count);
  double worst = 0;
  for (size_t i = 0; i < count; i++) {
    double want = reference(activation, x[i]), error = ulps(y[i], want);
    CHECK(error <= MOST_ULPS[activation], "activation %d of %.9g is %.9g, not %.9g: %.1f ulps",
          (int)activation, x[i], y[i], want, error);
    CHECK(activation != KP_GELU || x[i] > -1 || fpclassify(y[i]) != FP_SUBNORMAL,
          "gelu of %.9g is subnormal", x[i]);
    worst = fmax(worst, error);
  }
  guarded_free(memory);
  return worst;
}

int main(int argc, char **argv) {
  CHECK(argc == 2, "usage: test_activations STEP");
  const uint64_t step = strtoul(argv[1], NULL, 10);
  const float special[] = {0, -0.0F, INFINITY, -INFINITY, NAN, 0x1.fffffep127F, -0x1.fffffep127F};
  printf("%s: worst ulps", test_machine()->isa);
  for (kp_activation activation = KP_RELU; activation <= KP_SILU; activation++) {
    double worst = worst_of(activation, special, sizeof special / sizeof *special);
    for (uint64_t bits = 0; bits <= UINT32_MAX;) {
      float x[BATCH];
      for (size_t i = 0; i < BATCH; i++, bits += step) x[i] = kp_float_of((uint32_t)bits);
      worst = fmax(worst, worst_of(activation, x, BATCH));
    }
    printf(", activation %d: %.2f", (int)activation, worst);
  }
  printf("\n");
  return 0;
}
