/* Uses every function, enum member and field of release 0.1.0's kpgemm.h.
 * Each struct ends at a guard page, so a library that expects a longer one crashes. */
#include <kpgemm.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define CHECK(condition)                                            \
  do {                                                              \
    if (!(condition)) {                                             \
      (void)fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
      exit(EXIT_FAILURE);                                           \
    }                                                               \
  } while (0)

#define GUARDED(type, ...) ((type *)guarded(&(type){__VA_ARGS__}, sizeof(type)))

/* Large enough to be worth threads. */
enum { M = 67, K = 131, N = 259, STRIDE = 300 };

static float w[K][N], bias[N], x[STRIDE][STRIDE], y[STRIDE][STRIDE], residual[STRIDE][STRIDE];

static void *guarded(const void *value, size_t size) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
  return memcpy(pages + page - size, value, size);
}

/* Eighths, which every precision holds exactly. */
static float eighths(int index) { return (float)((index * 7 % 11) - 5) / 8; }

static void run_backwards(void *runs, size_t count, kp_task task, void *arg) {
  ++*(int *)runs;
  while (count--) task(arg, count);
}

static double activate(kp_activation activation, double v) {
  if (activation == KP_RELU) return fmax(v, 0);
  if (activation == KP_GELU) return v * (1 + erf(v / sqrt(2))) / 2;
  if (activation == KP_GELU_TANH) {
    return v * (1 + tanh(sqrt(2 / M_PI) * (v + (0.044715 * v * v * v)))) / 2;
  }
  if (activation == KP_SIGMOID) return 1 / (1 + exp(-v));
  if (activation == KP_TANH) return tanh(v);
  if (activation == KP_SILU) return v / (1 + exp(-v));
  return v;
}

static kp_packed *pack(kp_layout layout, kp_precision precision) {
  const bool left = layout == KP_K4M4;
  kp_format *format = GUARDED(kp_format, layout, precision, K, N);
  size_t bytes;
  CHECK(kp_packed_bytes(format, &bytes) == KP_OK);
  void *data = malloc(bytes);
  CHECK(kp_pack(format, &w[0][0], left ? 1 : N, left ? N : 1, data, bytes) == KP_OK);
  kp_packed *packed = GUARDED(kp_packed, *format, data, bytes);

  static float plain[K * N];
  CHECK(kp_unpack(packed, plain) == KP_OK);
  for (int p = 0; p < K; p++) {
    for (int j = 0; j < N; j++) CHECK(plain[left ? (j * K) + p : (p * N) + j] == w[p][j]);
  }
  return packed;
}

static void multiply(const kp_packed *packed, kp_activation activation, bool transposed,
                     const kp_executor *executor) {
  const bool left = packed->format.layout == KP_K4M4;
  memset(y, 0xff, sizeof y);
  CHECK(kp_matmul(packed, GUARDED(kp_product, M, &x[0][0], STRIDE, transposed, &y[0][0], STRIDE,
                                  bias, &residual[0][0], activation, executor)) == KP_OK);
  for (int i = 0; i < M; i += 11) {
    for (int j = 0; j < N; j++) {
      double sum = bias[j] + (left ? residual[j][i] : residual[i][j]);
      for (int p = 0; p < K; p++) sum += (left != transposed ? x[p][i] : x[i][p]) * w[p][j];
      CHECK(fabs((left ? y[j][i] : y[i][j]) - activate(activation, sum)) < 1e-4);
    }
  }
}

static void check_refusals(void) {
  kp_packed *packed = pack(KP_KN4, KP_F32);
  CHECK(kp_matmul(packed, GUARDED(kp_product, .m = 1, .x = &x[0][0])) == KP_BAD_ARGUMENT);
  CHECK(kp_matmul(packed, GUARDED(kp_product, .m = 1, .x = &x[0][0], .y = &x[0][0])) == KP_OVERLAP);
  packed->bytes -= sizeof(float);
  CHECK(kp_unpack(packed, &y[0][0]) == KP_BAD_SIZE);
  const float huge = 1e30F;
  CHECK(kp_pack(GUARDED(kp_format, KP_KN16, KP_F16_WEIGHTS, 1, 1), &huge, 1, 1, y, 2) ==
        KP_OUT_OF_RANGE);
  CHECK(strstr(kp_status_message(KP_BAD_ISA), "KPGEMM_ISA"));
  CHECK(strstr(kp_status_message(KP_NO_MEMORY), "memory"));
}

int main(void) {
  for (int i = 0; i < STRIDE * STRIDE; i++) {
    x[i / STRIDE][i % STRIDE] = eighths(i);
    residual[i / STRIDE][i % STRIDE] = eighths(i / 3);
  }
  for (int i = 0; i < K * N; i++) w[i / N][i % N] = eighths(i / 2);
  for (int j = 0; j < N; j++) bias[j] = eighths(j);

  const kp_packed *weights[] = {pack(KP_KN4, KP_F32),          pack(KP_K4M4, KP_F32),
                                pack(KP_KN16, KP_F32),         pack(KP_KN16, KP_F32_FAST),
                                pack(KP_KN16, KP_F16_WEIGHTS), pack(KP_KN16, KP_BF16),
                                pack(KP_KN16, KP_BF16_WEIGHTS)};
  const kp_activation activations[] = {KP_NO_ACTIVATION, KP_RELU, KP_GELU, KP_GELU_TANH,
                                       KP_SIGMOID,       KP_TANH, KP_SILU};
  int runs = 0;
  const kp_executor *executor = GUARDED(kp_executor, run_backwards, &runs, 2);
  for (size_t i = 0; i < sizeof weights / sizeof *weights; i++) {
    for (size_t j = 0; j < sizeof activations / sizeof *activations; j++) {
      multiply(weights[i], activations[j], j % 2, j % 3 ? executor : NULL);
    }
  }
  CHECK(runs > 0);
  check_refusals();
  puts(kp_isa());
  return EXIT_SUCCESS;
}
