/* A matrix product as the drivers see it, and the choice of a way to run it. */
#ifndef KPGEMM_DRIVER_PRODUCT_H
#define KPGEMM_DRIVER_PRODUCT_H

#include "base/machine.h"
#include "base/sizes.h"
#include "base/trace.h"
#include "kernels/output.h"

/* Every task that takes a share of the rows reads the weights again; this many make up for that. */
enum { KP_SHARE_ROWS = 48 };

/* y (m, n) = x (m, k) @ w (k, n). A left operand's product is this one transposed, which the
 * strides express. One stride of x and one of y is always 1. m and n are not 0. */
typedef struct {
  kp_format format;
  const void *w; /* NULL where the product is only being planned */
  size_t m;
  const float *x;
  size_t x_row, x_depth;
  kp_output output;
  size_t y_column;
  bool has_weights_at_hand; /* the product before left them in L2, so prefetching only costs */
} kp_problem;

/* How one thread cuts a product, for `inspect`. */
typedef struct {
  size_t rows, depth, columns, tile_rows, tile_columns;
} kp_block_sizes;

/* One way to run a product: a driver, and the kernels for it. */
typedef struct kp_method {
  const char *name;
  const char *arithmetic; /* as in kp_trace */
  float gain;             /* its rough speed over float32 FMAs, where arithmetic is the limit */
  unsigned needs;         /* the CPU's features */
  /* Whether it is the one to use, if the CPU has what it needs; NULL if it always is. */
  bool (*suits)(const struct kp_method *self, const kp_machine *machine, const kp_problem *problem);
  kp_status (*run)(const struct kp_method *self, const kp_problem *problem,
                   const kp_executor *executor);
  kp_block_sizes (*blocks)(const struct kp_method *self, const kp_problem *problem);
  const void *kernels; /* in the driver's own terms */
} kp_method;

/* The first of the precision's methods that this CPU has and that suits the problem. */
const kp_method *kp_choose_method(const kp_problem *problem);

/* Into how many tasks to cut a product. */
size_t kp_product_tasks(const kp_method *method, const kp_problem *problem,
                        const kp_executor *executor);

/* A product as tiles of rows, and the function that runs some of them against some columns. Those
 * start on a multiple of `strip`. */
typedef struct {
  size_t tiles, strip, scratch_bytes;
  void (*run)(const void *plan, kp_range tiles, kp_range columns, void *scratch);
  const void *plan;
} kp_regions;

kp_status kp_run_regions(const kp_method *method, const kp_problem *problem,
                         const kp_executor *executor, const kp_regions *regions);

/* kp_matmul without the trace line. `ran` is set to the method used, if there was work to do. */
kp_status kp_multiply(const kp_packed *packed, const kp_product *product, const kp_method **ran);

/* The same for a product that is known to be valid and dense, and not empty. */
kp_status kp_multiply_dense(const kp_format *format, const void *w, const kp_product *product,
                            const kp_method **ran);

/* The trace's fields for a product of `m` rows. `ran` may be NULL. */
kp_trace kp_product_trace(const kp_format *format, size_t m, const kp_method *ran);

#endif
