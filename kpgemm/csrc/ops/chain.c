/* Several small dense layers as one call. Each block of rows goes through all of them while it is
 * in cache. kpgemm/shared/ops/chain.py describes the inputs and the tag. */
#include "driver/product.h"
#include "driver/tasks.h"
#include "formats/format.h"
#include "kernels/basic/basic.h"
#include "ops/kind.h"

enum { MOST_LAYERS = 6, BLOCK_ROWS = 64 };
/* From this many vector multiply-adds in a row, blocks of half the rows are as fast, and give work
 * to twice the threads. */
enum { HEAVY_ROW_WORK = 4096 };

typedef struct {
  kp_format format;
  size_t bytes;
  kp_activation activation;
  size_t weight, bias; /* positions among the inputs; 0 where there is no bias */
} layer;

typedef struct {
  size_t count, widest; /* of the layers, and of the values between them */
  layer layers[MOST_LAYERS];
} chain;

/* `prefix`, then up to `most` numbers joined by "x". Gives their count. */
static size_t take_list(const char **text, const char *prefix, size_t *numbers, size_t most) {
  size_t count = 0;
  while (count < most && kp_take_number(text, count ? "x" : prefix, &numbers[count])) count++;
  return count;
}

static bool parse(const char **text, kp_op *op) {
  chain *self = op->state;
  size_t panel = 0, widths[MOST_LAYERS + 1] = {0};
  size_t precisions[MOST_LAYERS] = {0}, biases[MOST_LAYERS] = {0}, activations[MOST_LAYERS] = {0};
  if (!kp_take_number(text, ",panel=", &panel)) return false;
  const size_t listed = take_list(text, ",widths=", widths, MOST_LAYERS + 1);
  if (listed < 3 || (panel != 4 && panel != 16)) return false;
  const size_t count = self->count = listed - 1;
  if (take_list(text, ",precisions=", precisions, count) != count ||
      take_list(text, ",biases=", biases, count) != count ||
      take_list(text, ",activations=", activations, count) != count) {
    return false;
  }
  kp_add_input(op, KP_FLOAT32);
  for (size_t i = 0; i < count; i++) {
    if (precisions[i] >= kp_precision_count || biases[i] > 1 || activations[i] >= KP_ACTIVATIONS) {
      return false;
    }
    layer *each = &self->layers[i];
    const kp_precision precision = (kp_precision)precisions[i];
    const kp_layout layout = precision == KP_F32 && panel == 4 ? KP_KN4 : KP_KN16;
    each->format = (kp_format){layout, precision, widths[i], widths[i + 1]};
    each->activation = (kp_activation)activations[i];
    if (!widths[i] || !widths[i + 1] || kp_packed_bytes(&each->format, &each->bytes) != KP_OK) {
      return false;
    }
    each->weight = op->input_count;
    kp_add_input(op, kp_stored_type(precision));
    each->bias = biases[i] ? op->input_count : 0;
    if (each->bias) kp_add_input(op, KP_FLOAT32);
    if (i) self->widest = kp_max(self->widest, widths[i]);
  }
  return true;
}

static size_t last_width(const chain *op) { return op->layers[op->count - 1].format.n; }

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const chain *op = state;
  call->row_axes = kp_all_but_last_axis(call->inputs);
  for (size_t i = 0; i < op->count; i++) {
    const layer *each = &op->layers[i];
    const size_t size = kp_div(each->bytes, kp_element_bytes(each->format.precision));
    if (!kp_is_vector(&call->inputs[each->weight], size)) {
      return kp_fail(error, "layer %zu's packed weight must be a flat array of %zu values", i,
                     size);
    }
    if (each->bias && !kp_is_vector(&call->inputs[each->bias], each->format.n)) {
      return kp_fail(error, "layer %zu's bias must have shape (%zu,)", i, each->format.n);
    }
  }
  const kp_axes x = kp_tensor_axes(call->inputs);
  const size_t k = op->layers[0].format.k;
  return (kp_with_last_axis(x, last_width(op), &call->outputs->shape) &&
          (size_t)kp_from_end(x, 0) == k) ||
         kp_fail(error, "the input's last axis must have size %zu", k);
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  return kp_with_last_axis(kp_tensor_axes(inputs), last_width(state), &outputs->shape);
}

typedef struct {
  const chain *op;
  const kp_call *call;
  size_t rows, blocks, tasks;
  const kp_executor *inner;          /* for each product, where there is just one block */
  const kp_method *ran[MOST_LAYERS]; /* by the first task */
  size_t half;                       /* of a task's scratch, in floats */
} job;

/* The layers write to the two halves of `between` in turn. */
static kp_status run_block(const job *work, kp_range rows, float *between, const kp_method **ran) {
  const chain *op = work->op;
  const kp_tensor *inputs = work->call->inputs;
  const float *x = (const float *)inputs[0].data + (rows.begin * op->layers[0].format.k);
  float *output = work->call->outputs->data + (rows.begin * last_width(op));
  kp_status status = KP_OK;
  for (size_t i = 0; i < op->count && status == KP_OK; i++) {
    const layer *each = &op->layers[i];
    const kp_product product = {.m = rows.end - rows.begin,
                                .x = x,
                                .y = i + 1 < op->count ? between + (i % 2 * work->half) : output,
                                .bias = each->bias ? inputs[each->bias].data : NULL,
                                .activation = each->activation,
                                .executor = work->inner};
    status = kp_multiply_dense(&each->format, inputs[each->weight].data, &product, &ran[i]);
    x = product.y;
  }
  return status;
}

static kp_status run_blocks(void *arg, kp_range blocks, void *between) {
  job *work = arg;
  const kp_method *unreported[MOST_LAYERS];
  kp_status status = KP_OK;
  for (size_t block = blocks.begin; block < blocks.end && status == KP_OK; block++) {
    const kp_range rows = kp_share_of(work->rows, work->blocks, block);
    status = run_block(work, rows, between, blocks.begin ? unreported : work->ran);
  }
  return status;
}

/* In vector multiply-adds. */
static double work_of_row(const chain *op) {
  double work = 0;
  for (size_t i = 0; i < op->count; i++) {
    const kp_format *format = &op->layers[i].format;
    const kp_problem block = {.format = *format, .m = BLOCK_ROWS, .x_depth = 1};
    work += (double)format->k * (double)format->n / kp_choose_method(&block)->gain;
  }
  return work / (double)kp_basic()->lanes;
}

/* Blocks depend on the shapes alone, so the thread count never changes a result. */
static void share_out(job *work) {
  work->blocks = kp_min(work->rows, 1);
  work->tasks = 1;
  work->inner = work->call->executor;
  if (work->rows <= BLOCK_ROWS) return;
  const double row = work_of_row(work->op);
  const size_t rows = row < HEAVY_ROW_WORK ? BLOCK_ROWS : BLOCK_ROWS / 2;
  work->blocks = kp_round_up(kp_ceil_div(work->rows, rows), 2);
  work->tasks = kp_task_count(work->call->executor, row * (double)work->rows);
  work->inner = NULL;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_shape *shape = &call->outputs->shape;
  const chain *op = state;
  job work = {.op = op, .call = call, .rows = kp_values((kp_axes){shape->rank - 1, shape->dims})};
  share_out(&work);
  work.half =
      kp_round_up(kp_min(work.rows, BLOCK_ROWS) * op->widest, KP_CACHE_LINE / sizeof(float));
  const kp_status status = kp_share_out(call->executor, work.tasks, work.blocks,
                                        2 * work.half * sizeof(float), run_blocks, &work);
  /* Each layer has its line, like any product. The last one's holds the time of them all. */
  for (size_t i = 0; trace && i < op->count; i++) {
    if (i) kp_trace_end(kp_trace_begin(), call->host, call->name, trace);
    *trace = kp_product_trace(&op->layers[i].format, work.rows, work.ran[i]);
  }
  return status;
}

const kp_op_kind kp_chain_kind = {"chain", sizeof(chain), parse, plan, infer_shapes, run};
