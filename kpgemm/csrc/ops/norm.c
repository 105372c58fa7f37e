/* LayerNorm and RMSNorm; kpgemm/shared/ops/norm.py says what they compute. */
#include <math.h>

#include "driver/tasks.h"
#include "kernels/rowwise/rowwise.h"
#include "ops/heads.h"

/* A value takes about as long as this many vector multiply-adds. */
static const double VALUE_WORK = 1.5;

typedef struct {
  size_t size;
  float epsilon;
  bool centered, has_residual, has_scale, has_bias;
} norm;

static size_t input_count(const norm *n) {
  return (size_t)1 + n->has_residual + n->has_scale + n->has_bias;
}

static bool parse(const char **text, kp_op *op) {
  norm *n = op->state;
  if (!kp_take_size(text, ",size=", &n->size) || !kp_take_float(text, ",epsilon=", &n->epsilon) ||
      !isfinite(n->epsilon)) {
    return false;
  }
  n->centered = kp_take_word(text, ",centered");
  n->has_residual = kp_take_word(text, ",residual");
  n->has_scale = kp_take_word(text, ",scale");
  n->has_bias = kp_take_word(text, ",bias");
  for (size_t i = 0; i < input_count(n); i++) kp_add_input(op, KP_FLOAT32);
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const norm *n = state;
  call->row_axes = n->has_residual ? 0 : kp_all_but_last_axis(call->inputs);
  for (size_t i = 0; i < input_count(n); i++) {
    const bool is_vector = i > n->has_residual;
    if (call->inputs[i].rank == 0 || (is_vector && call->inputs[i].rank != 1) ||
        (size_t)call->inputs[i].dims[call->inputs[i].rank - 1] != n->size) {
      return kp_fail(error, "input %zu must %s %zu values", i,
                     is_vector ? "be a vector of" : "have rows of", n->size);
    }
  }
  return kp_broadcast(kp_tensor_axes(call->inputs), kp_tensor_axes(&call->inputs[n->has_residual]),
                      &call->outputs->shape) ||
         kp_fail(error, "the residual does not broadcast against x");
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const norm *n = state;
  const kp_tensor *x = inputs, *residual = &inputs[n->has_residual];
  return x->rank && residual->rank &&
         kp_broadcast(kp_tensor_axes(x), kp_tensor_axes(residual), &outputs->shape);
}

typedef struct {
  kp_normalization form;
  const kp_tensor *x, *residual;
  kp_axes output;
  float *y;
  size_t rows;
} norm_work;

/* Where the tensor has the row that broadcasts to this row of the output. */
static const float *row_in(const kp_tensor *tensor, const norm_work *work, size_t row) {
  const kp_axes shape = kp_tensor_axes(tensor);
  const size_t first = row * work->form.size;
  const bool is_whole = kp_values(shape) == work->rows * work->form.size;
  return (const float *)tensor->data +
         (is_whole ? first : kp_source_index(shape, work->output, first));
}

static kp_status run_rows(void *arg, kp_range rows, void *scratch) {
  (void)scratch;
  const norm_work *work = arg;
  const kp_rowwise_kernels *kernels = KP_BEST(kp_this_machine(), kp_rowwise);
  for (size_t row = rows.begin; row < rows.end; row++) {
    kernels->normalize(&work->form, row_in(work->x, work, row),
                       work->residual ? row_in(work->residual, work, row) : NULL,
                       work->y + (row * work->form.size));
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_shape *shape = &call->outputs->shape;
  const norm *n = state;
  const kp_tensor *next = call->inputs;
  const size_t values = kp_values(kp_axes_of(shape));
  norm_work work = {.form = {.size = n->size, .epsilon = n->epsilon, .centered = n->centered},
                    .x = next++,
                    .output = kp_axes_of(shape),
                    .y = call->outputs->data,
                    .rows = values / n->size};
  if (n->has_residual) work.residual = next++;
  if (n->has_scale) work.form.scale = (next++)->data;
  if (n->has_bias) work.form.bias = next->data;
  if (trace)
    *trace = (kp_trace){n->centered ? "norm-layer" : "norm-rms", NULL, work.rows, 1, n->size};
  const size_t tasks = kp_task_count(call->executor, (double)values * VALUE_WORK);
  return kp_share_out(call->executor, tasks, work.rows, 0, run_rows, &work);
}

const kp_op_kind kp_norm_kind = {"norm", sizeof(norm), parse, plan, infer_shapes, run};
