/* The C API's refusals, its round trip, and how it divides work. */
#include "driver/product.h"
#include "driver/tasks.h"
#include "kpgemm.h"
#include "support.h"

enum { M = 2, K = 3, N = 5 };

#define EXPECT(status, call) CHECK((call) == (status), "%s", kp_status_message(status))

static void check_packing(const float *w) {
  kp_format format = {KP_KN4, KP_F32, K, N};
  float packed[K * N], back[K * N];
  size_t bytes = 0;
  EXPECT(KP_OK, kp_packed_bytes(&format, &bytes));
  CHECK(bytes == sizeof packed, "%zu", bytes);
  EXPECT(KP_OK, kp_pack(&format, w, N, 1, packed, bytes));
  const float expected[] = {0, 1, 2, 3, 5, 6, 7, 8, 10, 11, 12, 13, 4, 9, 14};
  EXPECT(KP_OK, kp_unpack(&(kp_packed){format, packed, bytes}, back));
  for (int i = 0; i < K * N; i++) CHECK(packed[i] == expected[i] && back[i] == w[i], "%d", i);

  EXPECT(KP_BAD_SIZE, kp_pack(&format, w, N, 1, packed, bytes - 4));
  EXPECT(KP_BAD_ARGUMENT, kp_pack(&format, NULL, N, 1, packed, bytes));
  EXPECT(KP_BAD_ARGUMENT, kp_pack(NULL, w, N, 1, packed, bytes));
  EXPECT(KP_BAD_ARGUMENT, kp_packed_bytes(&(kp_format){KP_KN4, KP_BF16, K, N}, &bytes));
  EXPECT(KP_BAD_SIZE, kp_packed_bytes(&(kp_format){KP_KN4, KP_F32, 1UL << 40, 1UL << 40}, &bytes));
  const float large = 70000;
  EXPECT(KP_OUT_OF_RANGE,
         kp_pack(&(kp_format){KP_KN16, KP_F16_WEIGHTS, 1, 1}, &large, 1, 1, packed, 2));
}

static void check_products(const float *w) {
  float data[K * N], x[M * N] = {1, 0, 0, 0, 1, 1}, y[M * N];
  kp_packed packed = {{KP_KN4, KP_F32, K, N}, data, sizeof data};
  EXPECT(KP_OK, kp_pack(&packed.format, w, N, 1, data, sizeof data));
  EXPECT(KP_OK, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .y = y}));
  for (int j = 0; j < N; j++) CHECK(y[j] == w[j] && y[N + j] == w[N + j] + w[N + N + j], "%d", j);

  EXPECT(KP_OK, kp_matmul(&packed, &(kp_product){.m = 0}));
  EXPECT(KP_BAD_ARGUMENT, kp_matmul(&packed, NULL));
  EXPECT(KP_BAD_ARGUMENT, kp_matmul(&packed, &(kp_product){.m = M, .y = y}));
  EXPECT(KP_BAD_ARGUMENT, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .x_stride = 2, .y = y}));
  EXPECT(KP_BAD_SIZE, kp_matmul(&packed, &(kp_product){.m = SIZE_MAX, .x = x, .y = y}));
  EXPECT(KP_OVERLAP, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .y = x}));
  EXPECT(KP_OVERLAP, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .y = data}));
  EXPECT(KP_OVERLAP, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .y = y, .bias = y + N}));
  EXPECT(KP_OVERLAP, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .y = y, .residual = y}));
  packed.bytes--;
  EXPECT(KP_BAD_SIZE, kp_matmul(&packed, &(kp_product){.m = M, .x = x, .y = y}));
}

/* Tasks cover a product once, and on up to 64 threads none has half as much again as its share. */
static void check_even_split(size_t rows, size_t columns) {
  const size_t tiles = kp_ceil_div(rows, 6), strips = kp_ceil_div(columns, 64);
  for (size_t threads = 1; threads <= 64 && 2 * threads <= tiles * strips; threads++) {
    const kp_grid grid = kp_shape_grid(tiles, strips, rows / 48, threads);
    size_t covered = 0, most = 0;
    for (size_t task = 0; task < kp_grid_tasks(grid); task++) {
      const size_t size =
          kp_length(kp_grid_tiles(grid, task)) * kp_length(kp_grid_strips(grid, task));
      covered += size;
      most = kp_max(most, size);
    }
    CHECK(covered == tiles * strips && kp_grid_tasks(grid) <= threads &&
              2 * most <= 3 * kp_ceil_div(covered, threads),
          "%zu x %zu on %zu threads: %zu x %zu tasks, the largest with %zu of %zu", rows, columns,
          threads, grid.row_shares, grid.column_shares, most, covered);
  }
}

/* No thread waits for another's last task. */
static void check_whole_rounds(size_t pool) {
  const kp_executor executor = {.threads = pool};
  size_t tasks = 0;
  for (size_t work = 1000; work < 1UL << 34; work += work / 16) {
    tasks = kp_task_count(&executor, (double)work);
    CHECK(tasks <= pool || tasks % pool == 0, "%zu tasks for %zu threads", tasks, pool);
  }
  CHECK(tasks >= pool, "%zu tasks for %zu threads", tasks, pool);
}

static size_t tasks_for_one_row(size_t k, size_t n, size_t threads) {
  const kp_problem problem = {.format = {KP_KN4, KP_F32, k, n}, .m = 1};
  return kp_product_tasks(kp_choose_method(&problem), &problem, &(kp_executor){.threads = threads});
}

int main(void) {
  float w[K * N];
  for (int i = 0; i < K * N; i++) w[i] = (float)i;
  test_machine();
  check_packing(w);
  check_products(w);
  for (size_t rows = 1; rows < 5000; rows = (rows * 5 / 4) + 1) {
    for (size_t columns = 64; columns < 9000; columns = columns * 4 / 3)
      check_even_split(rows, columns);
  }
  for (size_t pool = 2; pool <= 64; pool++) check_whole_rounds(pool);
  CHECK(tasks_for_one_row(400, 400, 2) == 2 && tasks_for_one_row(100, 200, 2) == 1 &&
            tasks_for_one_row(2048, 2048, 64) == 64,
        "one row is split by the bytes of its weights");
  printf("%s: api ok\n", kp_isa());
  return 0;
}
