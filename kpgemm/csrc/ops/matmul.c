/* activation(x @ w + bias + residual), or the same with w on the left, with NumPy's broadcasting.
 * The inputs are (x, weight[, bias][, residual]); kpgemm/shared/ops/matmul.py describes the tags.
 */
#include "ops/matmul.h"

#include "driver/product.h"
#include "formats/format.h"
#include "ops/residual.h"

typedef kp_matmul_op matmul;

static void take_stack(const char **text, kp_shape *stack) {
  size_t size = 0;
  while (stack->rank < KP_MAX_RANK - 2 &&
         kp_take_number(text, stack->rank ? "x" : ",stack=", &size)) {
    stack->dims[stack->rank++] = (int64_t)size;
  }
}

/* Works out the weight's size. A size that no tensor has is left for the inputs' check to refuse.
 */
static bool measure(matmul *op) {
  size_t matrices = 0;
  if (kp_packed_bytes(&op->format, &op->matrix_bytes) != KP_OK) return false;
  const size_t values = kp_div(op->matrix_bytes, kp_element_bytes(op->format.precision));
  if (!kp_count_values(kp_axes_of(&op->stack), &matrices) ||
      __builtin_mul_overflow(matrices, values, &op->weight_values)) {
    op->weight_values = SIZE_MAX;
  }
  return true;
}

static bool parse(const char **text, kp_op *op) {
  matmul *self = op->state;
  kp_format *format = &self->format;
  self->takes_sizes = op->version == 2;
  format->layout = op->layout;
  if (!(self->takes_sizes ||
        (kp_take_number(text, ",k=", &format->k) && kp_take_number(text, ",n=", &format->n))) ||
      !kp_take_precision(text, op->version, &format->precision)) {
    return false;
  }
  if (!self->takes_sizes) take_stack(text, &self->stack);
  self->transposed = kp_take_word(text, ",transposed");
  self->has_bias = kp_take_word(text, ",bias");
  self->has_residual = kp_take_word(text, ",residual");
  kp_add_input(op, KP_FLOAT32);
  kp_add_input(op, kp_stored_type(format->precision));
  if (self->has_bias) kp_add_input(op, KP_FLOAT32);
  if (self->has_residual) kp_add_input(op, KP_FLOAT32);
  if (self->takes_sizes) kp_add_input(op, KP_FLOAT32);
  return kp_take_activation(text, KP_ACTIVATIONS, &self->activation) && measure(self);
}

static bool is_left(const matmul *op) { return op->format.layout == KP_K4M4; }
static size_t residual_index(const matmul *op) { return 2 + (size_t)op->has_bias; }

/* The op as if its sizes were in its tag: itself, or `scratch`. NULL if the last input is wrong. */
static const matmul *with_sizes(const matmul *op, const kp_tensor *inputs, matmul *scratch) {
  if (!op->takes_sizes) return op;
  const kp_axes sizes = kp_tensor_axes(&inputs[residual_index(op) + op->has_residual]);
  if (sizes.rank < 3 || sizes.dims[0] != 0) return NULL;
  *scratch = *op;
  scratch->format.k = (size_t)kp_from_end(sizes, 1);
  scratch->format.n = (size_t)kp_from_end(sizes, 0);
  scratch->stack.rank = sizes.rank - 3;
  for (size_t i = 0; i < scratch->stack.rank; i++) scratch->stack.dims[i] = sizes.dims[1 + i];
  return measure(scratch) ? scratch : NULL;
}

/* x as the product sees it. A vector is one row. */
typedef struct {
  kp_axes batch;
  int64_t m, k;
} operand;

static inline operand operand_of(const matmul *op, kp_axes x) {
  const bool k_is_last = x.rank == 1 || is_left(op) == op->transposed;
  return (operand){{x.rank > 1 ? x.rank - 2 : 0, x.dims},
                   kp_from_end(x, k_is_last ? 1 : 0),
                   kp_from_end(x, k_is_last ? 0 : 1)};
}

/* False if the batch axes do not broadcast. Sizes may be unknown. */
static inline bool product_shape(const matmul *op, kp_axes x, kp_shape *product) {
  const operand rows = operand_of(op, x);
  if (!kp_broadcast(rows.batch, kp_axes_of(&op->stack), product)) return false;
  if (x.rank > 1 && !is_left(op)) product->dims[product->rank++] = rows.m;
  product->dims[product->rank++] = (int64_t)op->format.n;
  if (x.rank > 1 && is_left(op)) product->dims[product->rank++] = rows.m;
  return true;
}

static bool check_constants(const matmul *op, const kp_tensor *inputs, kp_error *error) {
  if (!kp_is_vector(&inputs[1], op->weight_values)) {
    return kp_fail(error, "the packed weight must be a flat array of %zu values",
                   op->weight_values);
  }
  if (op->has_bias && !kp_is_vector(&inputs[2], op->format.n)) {
    return kp_fail(error, "the bias must have shape (%zu,)", op->format.n);
  }
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  matmul sized;
  const matmul *op = with_sizes(state, call->inputs, &sized);
  if (!op) return kp_fail(error, "the last input must have shape (0, ..., k, n)");
  if (!check_constants(op, call->inputs, error)) return false;
  const kp_axes x = kp_tensor_axes(call->inputs);
  if (x.rank < 1 + (size_t)op->transposed) return kp_fail(error, "the input has too few axes");
  const size_t k = (size_t)operand_of(op, x).k;
  if (k != op->format.k) {
    return kp_fail(error, "the input's inner size is %zu, but the weight's is %zu", k,
                   op->format.k);
  }
  kp_shape product;
  if (!product_shape(op, x, op->has_residual ? &product : &call->outputs->shape)) {
    return kp_fail(error, "the input's batch axes do not broadcast against the weight's");
  }
  if (x.rank > 1 && !op->stack.rank && !op->has_residual && !op->transposed) {
    const uint64_t depth_axis = (uint64_t)1 << (x.rank - (is_left(op) ? 2 : 1));
    call->row_axes = (((uint64_t)1 << x.rank) - 1) & ~depth_axis;
  }
  return !op->has_residual ||
         kp_plan_residual(kp_axes_of(&product), &call->inputs[residual_index(op)], call) ||
         kp_fail(error, "the added tensor does not broadcast against the product");
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const matmul *op = state;
  kp_shape product, *output = &outputs->shape;
  return !op->takes_sizes && inputs[0].rank &&
         product_shape(op, kp_tensor_axes(inputs), op->has_residual ? &product : output) &&
         (!op->has_residual ||
          kp_infer_residual(kp_axes_of(&product), &inputs[residual_index(op)], output));
}

/* What running needs beside the op. */
typedef struct {
  const matmul *op;
  const kp_call *call;
  kp_shape product;
  const kp_method *ran;
} job;

/* Runs `all` on each matrix of the batch, or on the batch as one matrix where it is one. */
static kp_status multiply_batch(job *work, kp_product all) {
  const matmul *op = work->op;
  const operand x = operand_of(op, kp_tensor_axes(&work->call->inputs[0]));
  const size_t k = op->format.k, n = op->format.n, m = (size_t)x.m;
  const char *w = work->call->inputs[1].data;
  if (op->stack.rank == 0 && !is_left(op) && !op->transposed) {
    all.m = kp_values(x.batch) * m;
    return kp_multiply_dense(&op->format, w, &all, &work->ran);
  }
  const kp_axes batch = {kp_max(x.batch.rank, op->stack.rank), work->product.dims};
  all.m = m;
  for (size_t i = 0, count = kp_values(batch); i < count; i++) {
    const char *matrix = w;
    kp_product one = all;
    if (k) {
      size_t position = kp_source_index(kp_axes_of(&op->stack), batch, i);
      matrix += position * op->matrix_bytes;
      one.x += kp_source_index(x.batch, batch, i) * m * k;
    }
    one.y += i * m * n;
    if (one.residual) one.residual += i * m * n;
    kp_status status = kp_multiply_dense(&op->format, matrix, &one, &work->ran);
    if (status != KP_OK) return status;
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_tensor *inputs = call->inputs;
  matmul sized;
  job work; /* clearing its shape would take longer than a small product */
  const matmul *op = work.op = with_sizes(state, inputs, &sized);
  work.call = call;
  work.ran = NULL;
  if (!op || !product_shape(op, kp_tensor_axes(&inputs[0]), &work.product)) return KP_BAD_SIZE;
  const kp_tensor *residual = op->has_residual ? &inputs[residual_index(op)] : NULL;
  const bool adds_later = residual && call->scratch_bytes;
  const kp_product all = {
      .x = inputs[0].data,
      .x_transposed = op->transposed,
      .y = adds_later ? call->scratch : call->outputs->data,
      .bias = op->has_bias ? inputs[2].data : NULL,
      .residual = residual && !adds_later ? residual->data : NULL,
      .activation = adds_later ? KP_NO_ACTIVATION : (kp_activation)op->activation.kind,
      .executor = call->executor};
  const kp_status status =
      kp_values(kp_axes_of(&call->outputs->shape)) ? multiply_batch(&work, all) : KP_OK;
  if (adds_later && status == KP_OK)
    kp_add_residual(kp_axes_of(&work.product), residual, op->activation, call);
  if (trace) {
    const size_t rows = op->format.n ? kp_values(kp_axes_of(&work.product)) / op->format.n : 0;
    *trace = kp_product_trace(&op->format, rows, work.ran);
  }
  return status;
}

const kp_op_kind kp_matmul_kind = {"matmul", sizeof(matmul), parse, plan, infer_shapes, run};
