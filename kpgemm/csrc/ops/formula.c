/* Elementwise steps in one pass over memory; kpgemm/shared/ops/formula.py describes the tag.
 *
 * The output is cut into blocks, and each block goes through all the steps while it is in L1. */
#include "driver/tasks.h"
#include "kernels/basic/basic.h"
#include "ops/kind.h"

enum { MOST_STEPS = 16, MOST_VALUES = KP_MAX_INPUTS + MOST_STEPS, BLOCK = KP_FORMULA_BLOCK };

/* One step on one value takes about as long as this many vector multiply-adds. */
static const double STEP_WORK = 0.5;

/* The values are numbered: first the inputs, and then the result of each step. */
typedef struct {
  kp_nonlinearity function;
  size_t a, b;   /* the same, if the function takes one value */
  size_t buffer; /* for its result; those of the inputs come first */
} step;

typedef struct {
  size_t inputs, count, buffers;
  step steps[MOST_STEPS];
} formula;

static bool take_numbers(const char **text, kp_nonlinearity *function) {
  if (function->kind == KP_LEAKY_RELU) return kp_take_float(text, ":", &function->slope);
  return function->kind != KP_CLIP ||
         (kp_take_float(text, ":", &function->low) && kp_take_float(text, ":", &function->high) &&
          function->low <= function->high);
}

static bool take_step(const char **text, size_t values, step *taken) {
  static const char *const names[KP_FUNCTIONS] = {
      "",      "relu:",  "gelu:",       "gelu-tanh:",  "sigmoid:", "tanh:",
      "silu:", "relu6:", "hard-swish:", "leaky-relu:", "clip:",    "sin:",
      "add:",  "sub:",   "mul:",        "div:",        "prelu:"};
  unsigned kind = KP_RELU;
  while (kind < KP_FUNCTIONS && !kp_take_number(text, names[kind], &taken->a)) kind++;
  taken->function.kind = kind;
  taken->b = taken->a;
  return kind < KP_FUNCTIONS && (kind < KP_ADD || kp_take_number(text, ":", &taken->b)) &&
         take_numbers(text, &taken->function) && taken->a < values && taken->b < values;
}

/* A buffer is used again once its value has been read for the last time. */
static void assign_buffers(formula *f) {
  size_t last_reader[MOST_VALUES] = {0}, free_from[MOST_VALUES] = {0};
  for (size_t i = 0; i < f->count; i++) last_reader[f->steps[i].a] = last_reader[f->steps[i].b] = i;
  for (size_t i = 0; i < f->count; i++) {
    size_t buffer = f->inputs;
    while (free_from[buffer] > i) buffer++;
    free_from[buffer] = last_reader[f->inputs + i] + 1;
    f->steps[i].buffer = buffer;
    f->buffers = kp_max(f->buffers, buffer + 1);
  }
}

static bool parse(const char **text, kp_op *op) {
  formula *f = op->state;
  if (op->version < 4 || !kp_take_number(text, ",operands=", &f->inputs) ||
      f->inputs > KP_MAX_INPUTS || !kp_take(text, ",steps=")) {
    return false;
  }
  do {
    if (f->count == MOST_STEPS || !take_step(text, f->inputs + f->count, &f->steps[f->count])) {
      return false;
    }
    f->count++;
  } while (kp_take(text, "+"));
  for (size_t i = 0; i < f->inputs; i++) kp_add_input(op, KP_FLOAT32);
  assign_buffers(f);
  return true;
}

static bool broadcast_all(const formula *f, const kp_tensor *inputs, kp_shape *output) {
  output->rank = 0;
  for (size_t i = 0; i < f->inputs; i++) {
    const kp_shape so_far = *output;
    if (!kp_broadcast(kp_axes_of(&so_far), kp_tensor_axes(&inputs[i]), output)) return false;
  }
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  return broadcast_all(state, call->inputs, &call->outputs->shape) ||
         kp_fail(error, "the formula's inputs do not broadcast against each other");
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const formula *f = state;
  for (size_t i = 0; i < f->inputs; i++) {
    if (!inputs[i].rank) return false;
  }
  return broadcast_all(f, inputs, &outputs->shape);
}

/* A run of the output's axes along all of which each input either varies or is repeated. */
typedef struct {
  size_t size;
  size_t steps[KP_MAX_INPUTS]; /* in each input; 0 where it is repeated */
} merged_axis;

typedef struct {
  const formula *formula;
  const kp_call *call;
  size_t rank;
  merged_axis axes[KP_MAX_RANK + 2]; /* the columns, the rows, and then the outer ones */
  size_t block_rows, blocks_down, blocks_across;
} job;

static void merge_axes(job *work) {
  const kp_axes output = kp_axes_of(&work->call->outputs->shape);
  const size_t inputs = work->formula->inputs;
  size_t inner[KP_MAX_INPUTS], last_varying = 0;
  for (size_t i = 0; i < inputs; i++) inner[i] = 1;
  for (size_t back = 0; back < output.rank; back++) {
    merged_axis axis = {.size = (size_t)kp_from_end(output, back)};
    size_t varying = 0;
    for (size_t i = 0; i < inputs; i++) {
      if (kp_from_end(kp_tensor_axes(&work->call->inputs[i]), back) == 1) continue;
      varying |= (size_t)1 << i;
      axis.steps[i] = inner[i];
      inner[i] *= axis.size;
    }
    if (!varying) continue;
    if (varying == last_varying) {
      work->axes[work->rank - 1].size *= axis.size;
    } else {
      work->axes[work->rank++] = axis;
    }
    last_varying = varying;
  }
  while (work->rank < 2) work->axes[work->rank++] = (merged_axis){.size = 1};
}

/* Whole rows, or a part of one row. */
typedef struct {
  size_t plane, row, column, rows, columns;
} block;

/* What a task has stretched an input into. That of a constant serves block after block. */
typedef struct {
  const float *source;
  size_t count;
} stretched_copy;

static const float *input_block(const job *work, size_t input, const block *at, float *buffer,
                                stretched_copy *held) {
  kp_stretched from = {work->call->inputs[input].data, work->axes[1].steps[input],
                       work->axes[0].steps[input]};
  from.x += (at->row * from.row_step) + (at->column * from.column_step);
  for (size_t axis = 2, plane = at->plane; plane; plane /= work->axes[axis++].size) {
    from.x += plane % work->axes[axis].size * work->axes[axis].steps[input];
  }
  const size_t count = at->rows * at->columns;
  if (from.column_step && (from.row_step || at->rows == 1)) return from.x;
  if (held->source != from.x || held->count < count) {
    kp_basic()->stretch(from, at->rows, at->columns, buffer);
    *held = (stretched_copy){from.x, count};
  }
  return buffer;
}

static kp_status run_blocks(void *arg, kp_range blocks, void *scratch) {
  const job *work = arg;
  const formula *f = work->formula;
  const kp_basic_kernels *kernels = kp_basic();
  const size_t columns = work->axes[0].size, rows = work->axes[1].size;
  float (*buffers)[BLOCK] = scratch;
  stretched_copy held[KP_MAX_INPUTS] = {0};
  for (size_t index = blocks.begin; index < blocks.end; index++) {
    const size_t line = kp_div(index, work->blocks_across);
    block at = {.plane = kp_div(line, work->blocks_down),
                .column = (index - (line * work->blocks_across)) * BLOCK};
    at.row = (line - (at.plane * work->blocks_down)) * work->block_rows;
    at.rows = kp_min(work->block_rows, rows - at.row);
    at.columns = kp_min(BLOCK, columns - at.column);
    const float *values[MOST_VALUES];
    for (size_t i = 0; i < f->inputs; i++) {
      values[i] = input_block(work, i, &at, buffers[i], &held[i]);
    }
    float *y = work->call->outputs->data + (((at.plane * rows) + at.row) * columns) + at.column;
    for (size_t i = 0; i < f->count; i++) {
      const step *s = &f->steps[i];
      float *result = i + 1 == f->count ? y : buffers[s->buffer];
      kernels->calculate(s->function, values[s->a], values[s->b], at.rows * at.columns, result);
      values[f->inputs + i] = result;
    }
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const formula *f = state;
  const size_t values = kp_values(kp_axes_of(&call->outputs->shape));
  if (trace) *trace = (kp_trace){"formula", NULL, values, f->count, 1};
  if (!values) return KP_OK;
  job work = {.formula = f, .call = call};
  merge_axes(&work);
  const size_t columns = work.axes[0].size, rows = work.axes[1].size;
  work.block_rows = kp_max(kp_div(BLOCK, columns), 1);
  work.blocks_down = kp_ceil_div(rows, work.block_rows);
  work.blocks_across = kp_ceil_div(columns, BLOCK);
  const size_t blocks = kp_div(values, rows * columns) * work.blocks_down * work.blocks_across;
  const size_t tasks =
      kp_task_count(call->executor, (double)values * (double)(f->count + 1) * STEP_WORK);
  return kp_share_out(call->executor, tasks, blocks, f->buffers * BLOCK * sizeof(float), run_blocks,
                      &work);
}

const kp_op_kind kp_formula_kind = {"formula", sizeof(formula), parse, plan, infer_shapes, run};
