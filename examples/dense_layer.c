/* A dense layer on KPGEMM's C API: pack the weight once, then multiply as often as you like.
 * `annc-opt doctor` prints where the header and the library are.
 *
 *   cc examples/dense_layer.c -I KPGEMM/include -L KPGEMM/lib -lkpgemm -Wl,-rpath,KPGEMM/lib */
#include <kpgemm.h>
#include <stdio.h>
#include <stdlib.h>

enum { M = 2, K = 3, N = 5 };

static const float WEIGHT[K][N] = {{1, 0, -1, 2, 0}, {0, 1, -1, 0, 3}, {1, 1, -1, 1, 1}};
static const float BIAS[N] = {0, 10, 7, 0, -1};
static const float X[M][K] = {{1, 2, 3}, {4, 5, 6}};

static void check(kp_status status) {
  if (status == KP_OK) return;
  (void)fprintf(stderr, "%s\n", kp_status_message(status));
  exit(EXIT_FAILURE);
}

int main(void) {
  kp_packed weight = {.format = {.layout = KP_KN4, .precision = KP_F32, .k = K, .n = N}};
  check(kp_packed_bytes(&weight.format, &weight.bytes));
  void *panels = aligned_alloc(64, (weight.bytes + 63) / 64 * 64);
  check(panels ? KP_OK : KP_NO_MEMORY);
  check(kp_pack(&weight.format, &WEIGHT[0][0], N, 1, panels, weight.bytes));
  weight.data = panels;

  float y[M][N];
  kp_product layer = {.m = M, .x = &X[0][0], .y = &y[0][0], .bias = BIAS, .activation = KP_RELU};
  check(kp_matmul(&weight, &layer));

  printf("relu(x @ w + bias) on the %s kernel:\n", kp_isa());
  for (int row = 0; row < M; row++) {
    for (int column = 0; column < N; column++) printf("%4g", y[row][column]);
    printf("\n");
  }
  free(panels);
  return EXIT_SUCCESS;
}
