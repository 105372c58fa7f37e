/* The gate of a feed-forward layer; kpgemm/_ops/gate.py says what it computes. */
#include "driver/tasks.h"
#include "kernels/rowwise/rowwise.h"
#include "ops/heads.h"

/* A value takes about as long as this many vector multiply-adds. */
static const double VALUE_WORK = 2;

typedef struct {
  size_t size;
  kp_activation activation;
  bool swapped;
} gate;

static bool parse(const kp_tags *tags, const char **text, kp_op *op) {
  gate *g = KP_STATE(op, gate);
  kp_add_input(op, KP_FLOAT32);
  if (tags->rhs_format || tags->lhs_format || !kp_take_size(text, ",size=", &g->size)) return false;
  g->swapped = kp_take_word(text, ",swapped");
  return kp_take_activation(text, &g->activation);
}

static bool halve(const gate *g, kp_axes x, kp_shape *output) {
  output->rank = x.rank;
  for (size_t i = 0; i < x.rank; i++) {
    output->dims[i] = i + 1 < x.rank ? x.dims[i] : (int64_t)g->size;
  }
  return x.rank > 0;
}

static bool output_shape(const void *state, const kp_tensor *inputs, kp_shape *output,
                         kp_error *error) {
  const gate *g = state;
  const kp_axes x = kp_tensor_axes(&inputs[0]);
  return ((size_t)kp_from_end(x, 0) == 2 * g->size && halve(g, x, output)) ||
         kp_fail(error, "x must have rows of %zu values", 2 * g->size);
}

static bool infer_shape(const void *state, const kp_shape *inputs, kp_shape *output) {
  return halve(state, kp_axes_of(&inputs[0]), output);
}

static bool counts_rows(const void *state, const kp_tensor *inputs, size_t axis) {
  (void)state;
  return axis + 1 < inputs[0].rank;
}

typedef struct {
  const gate *gate;
  const kp_call *call;
  size_t rows, tasks;
} gate_work;

static void run_task(void *arg, size_t index) {
  const gate_work *work = arg;
  const gate *g = work->gate;
  const kp_rowwise_kernels *kernels = KP_BEST(kp_this_machine(), kp_rowwise);
  const kp_range rows = kp_share_of(work->rows, work->tasks, index);
  for (size_t row = rows.begin; row < rows.end; row++) {
    const float *first = (const float *)work->call->inputs[0].data + (row * 2 * g->size);
    const float *second = first + g->size;
    kernels->gate(g->activation, g->swapped ? second : first, g->swapped ? first : second, g->size,
                  work->call->output + (row * g->size));
  }
}

static kp_status run(const void *state, const kp_call *call, const kp_shape *shape,
                     kp_trace *trace) {
  const gate *g = state;
  const size_t values = kp_values(kp_axes_of(shape)), rows = values / g->size;
  gate_work work = {g, call, rows,
                    kp_min(kp_task_count(call->executor, (double)values * VALUE_WORK), rows)};
  if (trace) *trace = (kp_trace){"gate", NULL, rows, 1, g->size};
  kp_run_tasks(call->executor, work.tasks, run_task, &work);
  return KP_OK;
}

const kp_op_kind kp_gate_kind = {.name = "gate",
                                 .parse = parse,
                                 .output_shape = output_shape,
                                 .infer_shape = infer_shape,
                                 .counts_rows = counts_rows,
                                 .run = run};
