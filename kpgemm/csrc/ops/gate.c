/* The gate of a feed-forward layer; kpgemm/shared/ops/gate.py says what it computes. */
#include "driver/tasks.h"
#include "kernels/rowwise/rowwise.h"
#include "ops/heads.h"

/* A value takes about as long as this many vector multiply-adds. */
static const double VALUE_WORK = 2;

typedef struct {
  size_t size;
  kp_nonlinearity activation;
  bool swapped;
} gate;

static bool parse(const char **text, kp_op *op) {
  gate *g = op->state;
  kp_add_input(op, KP_FLOAT32);
  if (!kp_take_size(text, ",size=", &g->size)) return false;
  g->swapped = kp_take_word(text, ",swapped");
  return kp_take_activation(text, KP_ACTIVATIONS, &g->activation);
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const gate *g = state;
  call->row_axes = kp_all_but_last_axis(call->inputs);
  const kp_axes x = kp_tensor_axes(call->inputs);
  return ((size_t)kp_from_end(x, 0) == 2 * g->size &&
          kp_with_last_axis(x, g->size, &call->outputs->shape)) ||
         kp_fail(error, "x must have rows of %zu values", 2 * g->size);
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  return kp_with_last_axis(kp_tensor_axes(inputs), ((const gate *)state)->size, &outputs->shape);
}

typedef struct {
  const gate *gate;
  const kp_call *call;
} gate_work;

static kp_status run_rows(void *arg, kp_range rows, void *scratch) {
  (void)scratch;
  const gate_work *work = arg;
  const gate *g = work->gate;
  const kp_rowwise_kernels *kernels = KP_BEST(kp_this_machine(), kp_rowwise);
  for (size_t row = rows.begin; row < rows.end; row++) {
    const float *first = (const float *)work->call->inputs[0].data + (row * 2 * g->size);
    const float *second = first + g->size;
    kernels->gate((kp_activation)g->activation.kind, g->swapped ? second : first,
                  g->swapped ? first : second, g->size,
                  work->call->outputs->data + (row * g->size));
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const gate *g = state;
  const size_t values = kp_values(kp_axes_of(&call->outputs->shape)), rows = values / g->size;
  if (trace) *trace = (kp_trace){"gate", NULL, rows, 1, g->size};
  const size_t tasks = kp_task_count(call->executor, (double)values * VALUE_WORK);
  return kp_share_out(call->executor, tasks, rows, 0, run_rows, &(gate_work){g, call});
}

const kp_op_kind kp_gate_kind = {"gate", sizeof(gate), parse, plan, infer_shapes, run};
