/* Validates a product from the C API, restates it for the drivers, and picks one. */
#include "driver/product.h"

#include "base/scratch.h"
#include "driver/tasks.h"
#include "formats/format.h"
#include "kernels/basic/basic.h"

/* Moving a cache line of x, y or the weights takes as long as about this many vector multiply-adds.
 * Weights count for more, since each thread also brings an L2 to keep them in. */
enum { ROW_LINE_WORK = 5, WEIGHT_LINE_WORK = 12 };
/* From this many rows each, tasks had better share the rows than the columns. Each then finds its
 * x in its own cache, where the layer before left it. */
enum { GOOD_SHARE_ROWS = 32 };

typedef struct {
  const void *start;
  size_t bytes;
} span;

/* Finds the memory of a row-major matrix, and replaces a stride of 0 with the dense one. */
static kp_status locate(const float *data, size_t rows, size_t columns, size_t *stride,
                        span *memory) {
  *memory = (span){data, 0};
  if (*stride == 0) *stride = columns;
  if (*stride < columns) return KP_BAD_ARGUMENT;
  if (rows == 0 || columns == 0) return KP_OK;
  size_t size = 0;
  if (__builtin_mul_overflow(rows, *stride, &size) || size > KP_MOST_VALUES) return KP_BAD_SIZE;
  memory->bytes = (size - *stride + columns) * sizeof *data;
  return data && (uintptr_t)data % sizeof *data == 0 ? KP_OK : KP_BAD_ARGUMENT;
}

static bool overlap(span a, span b) {
  uintptr_t first = (uintptr_t)a.start, second = (uintptr_t)b.start;
  return a.bytes && b.bytes && first < second + b.bytes && second < first + a.bytes;
}

const kp_method *kp_choose_method(const kp_problem *problem) {
  const kp_machine *machine = kp_this_machine();
  const kp_method *const *method = kp_precisions[problem->format.precision].methods;
  for (; method[1]; method++) {
    const kp_method *each = *method;
    if (kp_has(machine, each->needs) && (!each->suits || each->suits(each, machine, problem)))
      break;
  }
  return *method;
}

size_t kp_product_tasks(const kp_method *method, const kp_problem *problem,
                        const kp_executor *executor) {
  if (!executor || executor->threads <= 1) return 1;
  const double m = (double)problem->m, k = (double)problem->format.k, n = (double)problem->format.n;
  const double weight_bytes = k * n * (double)kp_element_bytes(problem->format.precision);
  const double reading =
      (WEIGHT_LINE_WORK * weight_bytes) + (ROW_LINE_WORK * m * (k + n) * sizeof(float));
  const double arithmetic = m * k * n / ((double)kp_basic()->lanes * method->gain);
  return kp_task_count(executor, arithmetic + (reading / KP_CACHE_LINE));
}

typedef struct {
  const kp_regions *regions;
  kp_grid grid;
  size_t n;
} gridded;

static kp_status run_cells(void *arg, kp_range cells, void *scratch) {
  const gridded *all = arg;
  const size_t strip = all->regions->strip;
  for (size_t cell = cells.begin; cell < cells.end; cell++) {
    const kp_range strips = kp_grid_strips(all->grid, cell);
    const kp_range columns = {strips.begin * strip, kp_min(strips.end * strip, all->n)};
    all->regions->run(all->regions->plan, kp_grid_tiles(all->grid, cell), columns, scratch);
  }
  return KP_OK;
}

kp_status kp_run_regions(const kp_method *method, const kp_problem *problem,
                         const kp_executor *executor, const kp_regions *regions) {
  const size_t tasks = kp_product_tasks(method, problem, executor);
  const size_t n = problem->format.n;
  if (tasks == 1) { /* a small product would notice the way through a grid */
    kp_scratch holder;
    void *scratch = kp_take_scratch(&holder, regions->scratch_bytes);
    if (scratch)
      regions->run(regions->plan, (kp_range){0, regions->tiles}, (kp_range){0, n}, scratch);
    kp_free_scratch(&holder);
    return scratch ? KP_OK : KP_NO_MEMORY;
  }
  gridded all = {regions,
                 kp_shape_grid(regions->tiles, kp_ceil_div(n, regions->strip),
                               problem->m / GOOD_SHARE_ROWS, tasks),
                 n};
  const size_t cells = kp_grid_tasks(all.grid);
  return kp_share_out(executor, cells, cells, regions->scratch_bytes, run_cells, &all);
}

static kp_status run(const kp_format *format, const void *w, const kp_product *product,
                     size_t x_stride, size_t y_stride, const kp_method **ran) {
  const bool left = format->layout == KP_K4M4, k_is_last = left == product->x_transposed;
  kp_problem problem = {
      .format = *format,
      .w = w,
      .m = product->m,
      .x = product->x,
      .x_row = k_is_last ? x_stride : 1,
      .x_depth = k_is_last ? 1 : x_stride,
      .output = {product->y,
                 left ? 1 : y_stride,
                 product->bias,
                 product->residual,
                 {.kind = product->activation}},
      .y_column = left ? y_stride : 1,
  };
  if (format->k == 0) {
    /* Nothing is read, and the pointers may be null, which C cannot add even 0 to. */
    static const float nothing;
    problem.w = w ? w : &nothing;
    problem.x = &nothing;
    problem.x_row = 0;
    problem.x_depth = 1;
  }
  *ran = kp_choose_method(&problem);
  return (*ran)->run(*ran, &problem, product->executor);
}

kp_status kp_multiply_dense(const kp_format *format, const void *w, const kp_product *product,
                            const kp_method **ran) {
  const bool left = format->layout == KP_K4M4, k_is_last = left == product->x_transposed;
  return run(format, w, product, k_is_last ? format->k : product->m, left ? product->m : format->n,
             ran);
}

kp_status kp_multiply(const kp_packed *packed, const kp_product *product, const kp_method **ran) {
  kp_status status = kp_check_packed(packed);
  if (status != KP_OK) return status;
  if (!product || (unsigned)product->activation >= KP_ACTIVATIONS ||
      (product->executor && !product->executor->run) ||
      ((uintptr_t)product->bias | (uintptr_t)product->residual) % sizeof(float)) {
    return KP_BAD_ARGUMENT;
  }
  if (!kp_isa()) return KP_BAD_ISA;

  size_t m = product->m, k = packed->format.k, n = packed->format.n;
  bool left = packed->format.layout == KP_K4M4, k_is_last = left == product->x_transposed;
  size_t x_stride = product->x_stride, y_stride = product->y_stride;
  span x, y;
  status = locate(product->x, k_is_last ? m : k, k_is_last ? k : m, &x_stride, &x);
  if (status != KP_OK) return status;
  status = locate(product->y, left ? n : m, left ? m : n, &y_stride, &y);
  if (status != KP_OK || y.bytes == 0) return status;
  span bias = {product->bias, product->bias ? n * sizeof(float) : 0};
  span residual = {product->residual, product->residual ? y.bytes : 0};
  if (overlap(y, x) || overlap(y, (span){packed->data, packed->bytes}) || overlap(y, bias) ||
      overlap(y, residual)) {
    return KP_OVERLAP;
  }

  return run(&packed->format, packed->data, product, x_stride, y_stride, ran);
}

kp_trace kp_product_trace(const kp_format *format, size_t m, const kp_method *ran) {
  const bool left = format->layout == KP_K4M4;
  return (kp_trace){kp_layout_names[format->layout], ran ? ran->arithmetic : NULL,
                    left ? format->n : m, format->k, left ? m : format->n};
}

kp_status kp_matmul(const kp_packed *packed, const kp_product *product) {
  double began = kp_trace_begin();
  const kp_method *ran = NULL;
  kp_status status = kp_multiply(packed, product, &ran);
  if (status == KP_OK && began != 0) {
    const kp_trace trace = kp_product_trace(&packed->format, product->m, ran);
    kp_trace_end(began, "c", NULL, &trace);
  }
  return status;
}
