/* Attention; kpgemm/shared/ops/attention.py says what it computes. */
#include <math.h>
#include <string.h>

#include "driver/narrow.h"
#include "ops/heads.h"

typedef struct {
  kp_attention_form form;
  kp_heads q, k, v, out;
  size_t step_inputs[KP_MAX_STEPS]; /* each step's input, or 0 if it takes none */
} attention;

static bool take_window(const char **text, kp_score_step *step) {
  step->opposite = kp_take(text, ":opposite");
  if (!kp_take(text, ":shift=")) return true;
  const bool is_negative = kp_take(text, "-");
  size_t distance = 0;
  if (!kp_take_number(text, "", &distance)) return false;
  step->shift = is_negative ? -(int64_t)distance : (int64_t)distance;
  return true;
}

static bool take_step(const char **text, int version, kp_score_step *step) {
  static const char *const NAMES[KP_STEP_KINDS] = {
      "bias", "keep:", "drop:", "causal:", "causal-end:", "times:", "floor:", "cap:", "ceiling:"};
  size_t kind = 0;
  while (kind < KP_STEP_KINDS && !kp_take(text, NAMES[kind])) kind++;
  if (kind == KP_STEP_KINDS) return false;
  step->kind = (kp_step_kind)kind;
  if (kind == KP_STEP_BIAS) return true;
  if (!kp_take_float(text, "", &step->value)) return false;
  if (kind == KP_STEP_TIMES || kind == KP_STEP_CAP) {
    return isfinite(step->value) && step->value != 0;
  }
  if (kind == KP_STEP_CEILING) return version >= 4 && isfinite(step->value);
  if (kind != KP_STEP_FLOOR) {
    step->adds = kp_take(text, ":adds");
    step->zeroes = kp_take(text, ":zeroes");
  }
  const bool may_be_window = version >= 4 && kp_is_causal(step->kind);
  return step->value < INFINITY && (!may_be_window || take_window(text, step));
}

static bool take_steps(const char **text, kp_op *op, attention *a) {
  for (size_t i = 0; i < KP_MAX_STEPS && kp_take(text, i ? "+" : ",steps="); i++) {
    kp_score_step *step = &a->form.steps[a->form.step_count++];
    if (!take_step(text, op->version, step)) return false;
    if (step->kind <= KP_STEP_DROP) {
      a->step_inputs[i] = op->input_count;
      kp_add_input(op, step->kind == KP_STEP_BIAS ? KP_FLOAT32 : KP_BOOL);
    }
  }
  return true;
}

static bool take_softmax(const char **text, kp_softmax *softmax) {
  static const char *const NAMES[KP_SOFTMAXES] = {"plain", "nan-to-zero", "empty-to-zero"};
  size_t position = 0;
  if (!kp_take(text, ",softmax=") || !kp_take_name(text, NAMES, KP_SOFTMAXES, &position)) {
    return false;
  }
  *softmax = (kp_softmax)position;
  return true;
}

/* float32 is not spelled out. */
static bool take_precision(const char **text, int version, kp_precision *precision) {
  *precision = KP_F32;
  if (!**text) return true;
  return version >= 4 && kp_take_precision(text, version, precision) &&
         (*precision == KP_INT8 || *precision == KP_INT16 || *precision == KP_BF16);
}

static bool parse(const char **text, kp_op *op) {
  attention *a = op->state;
  kp_attention_form *form = &a->form;
  if (!kp_take_size(text, ",heads=", &form->heads) ||
      !kp_take_size(text, ",kv-heads=", &form->kv_heads) || form->heads % form->kv_heads ||
      !kp_take_size(text, ",size=", &form->size) ||
      !kp_take_size(text, ",value-size=", &form->value_size) ||
      !kp_take_heads(text, ",q=", form->heads, form->size, &a->q) ||
      !kp_take_heads(text, ",k=", form->kv_heads, form->size, &a->k) ||
      !kp_take_heads(text, ",v=", form->kv_heads, form->value_size, &a->v)) {
    return false;
  }
  a->out = (kp_heads){.step = form->value_size, .count = form->heads, .size = form->value_size};
  const size_t last = kp_max(a->q.input, kp_max(a->k.input, a->v.input));
  if (last > 2) return false;
  for (size_t i = 0; i <= last; i++) kp_add_input(op, KP_FLOAT32);
  if (!kp_take_order(text, ",out=", &a->out.order) ||
      !kp_take_float(text, ",scale=", &form->scale) || !take_steps(text, op, a)) {
    return false;
  }
  return isfinite(form->scale) && take_softmax(text, &form->softmax) &&
         take_precision(text, op->version, &form->precision);
}

/* What two sizes broadcast to. If they clash, the checks that follow will say so. */
static int64_t joint_size(int64_t a, int64_t b) {
  kp_shape joint = {0};
  return kp_broadcast((kp_axes){1, &a}, (kp_axes){1, &b}, &joint) ? joint.dims[0] : a;
}

/* (batch, heads, rows, keys). While `inferring`, sizes may be unknown, and so is a rank of 0. */
static kp_shape shape_of_scores(const attention *a, const kp_tensor *inputs, bool inferring) {
  const kp_axes q = kp_tensor_axes(&inputs[a->q.input]), k = kp_tensor_axes(&inputs[a->k.input]);
  int64_t batch = joint_size(kp_heads_batch(&a->q, q), kp_heads_batch(&a->k, k));
  int64_t rows = kp_heads_length(&a->q, q);
  batch = joint_size(batch, kp_heads_batch(&a->v, kp_tensor_axes(&inputs[a->v.input])));
  for (size_t i = 0; i < a->form.step_count; i++) {
    if (!a->step_inputs[i]) continue;
    const kp_axes step = kp_tensor_axes(&inputs[a->step_inputs[i]]);
    const bool is_known = step.rank || !inferring;
    batch = joint_size(batch, is_known ? kp_from_end(step, 3) : KP_UNKNOWN);
    rows = joint_size(rows, is_known ? kp_from_end(step, 1) : KP_UNKNOWN);
  }
  return (kp_shape){4, {batch, (int64_t)a->form.heads, rows, kp_heads_length(&a->k, k)}};
}

static kp_shape shape_of_output(const attention *a, const kp_shape *scores) {
  const int64_t batch = scores->dims[0], heads = scores->dims[1], queries = scores->dims[2];
  const int64_t size = (int64_t)a->form.value_size;
  if (a->out.order == KP_BLW) return (kp_shape){3, {batch, queries, heads * size}};
  if (a->out.order == KP_LBW) return (kp_shape){3, {queries, batch, heads * size}};
  return (kp_shape){4, {batch, heads, queries, size}};
}

static bool check_operand(const kp_heads *heads, const kp_tensor *inputs, int64_t batch,
                          const char *name, kp_error *error) {
  const kp_axes shape = kp_tensor_axes(&inputs[heads->input]);
  const int64_t own = kp_heads_batch(heads, shape);
  return kp_check_heads(heads, shape, name, error) &&
         (own == 1 || own == batch || kp_fail(error, "%s has another batch size", name));
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const attention *a = state;
  const kp_shape scores = shape_of_scores(a, call->inputs, false);
  if (!check_operand(&a->q, call->inputs, scores.dims[0], "the query", error) ||
      !check_operand(&a->k, call->inputs, scores.dims[0], "the key", error) ||
      !check_operand(&a->v, call->inputs, scores.dims[0], "the value", error)) {
    return false;
  }
  if (kp_heads_length(&a->v, kp_tensor_axes(&call->inputs[a->v.input])) != scores.dims[3]) {
    return kp_fail(error, "the key and the value differ in length");
  }
  for (size_t i = 0; i < a->form.step_count; i++) {
    const size_t input = a->step_inputs[i];
    if (input && !kp_broadcasts_to_heads(kp_tensor_axes(&call->inputs[input]), scores.dims)) {
      return kp_fail(error, "the mask or bias does not broadcast to %lldx%lldx%lldx%lld scores",
                     (long long)scores.dims[0], (long long)scores.dims[1],
                     (long long)scores.dims[2], (long long)scores.dims[3]);
    }
  }
  call->outputs->shape = shape_of_output(a, &scores);
  return true;
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const kp_shape scores = shape_of_scores(state, inputs, true);
  outputs->shape = shape_of_output(state, &scores);
  return true;
}

/* One query meets masks with several rows, and gives an output for each of them. */
static kp_status attend_to_each_row(kp_attention problem, const kp_executor *executor) {
  const size_t rows = problem.queries;
  problem.queries = 1;
  for (size_t row = 0; row < rows; row++) {
    const kp_status status = kp_attend(&problem, executor);
    if (status != KP_OK) return status;
    problem.y += problem.y_strides.row;
    for (size_t i = 0; i < problem.form->step_count; i++) {
      kp_head_tensor *mask = &problem.step_inputs[i];
      const size_t width = problem.form->steps[i].kind == KP_STEP_BIAS ? sizeof(float) : 1;
      if (mask->data) mask->data = (const char *)mask->data + (mask->strides.row * width);
    }
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_shape *shape = &call->outputs->shape;
  const attention *a = state;
  const kp_shape scores = shape_of_scores(a, call->inputs, false);
  kp_attention problem = {.form = &a->form,
                          .batch = (size_t)scores.dims[0],
                          .queries = (size_t)scores.dims[2],
                          .keys = (size_t)scores.dims[3],
                          .y = call->outputs->data};
  const int64_t queries = kp_heads_length(&a->q, kp_tensor_axes(&call->inputs[a->q.input]));
  if (trace) {
    const kp_narrow_method *method = kp_choose_narrow(a->form.precision, (size_t)queries);
    *trace = (kp_trace){
        kp_attends_singly(a->form.precision, problem.queries) ? "attention-single" : "attention",
        method ? method->arithmetic : NULL, problem.batch * a->form.heads * problem.queries,
        a->form.size, problem.keys};
  }
  const size_t values = kp_values(kp_axes_of(shape));
  if (values == 0) return KP_OK;
  if (problem.keys == 0) {
    memset(call->outputs->data, 0, values * sizeof(float));
    return KP_OK;
  }
  problem.q = kp_view_heads(&a->q, &call->inputs[a->q.input]);
  problem.k = kp_view_heads(&a->k, &call->inputs[a->k.input]);
  problem.v = kp_view_heads(&a->v, &call->inputs[a->v.input]);
  problem.y_strides = kp_heads_strides(&a->out, kp_axes_of(shape));
  for (size_t i = 0; i < a->form.step_count; i++) {
    const size_t input = a->step_inputs[i];
    if (input) problem.step_inputs[i] = kp_view_broadcast(&call->inputs[input]);
  }
  return queries == scores.dims[2] ? kp_attend(&problem, call->executor)
                                   : attend_to_each_row(problem, call->executor);
}

const kp_op_kind kp_attention_kind = {"attention", sizeof(attention), parse,
                                      plan,        infer_shapes,      run};
