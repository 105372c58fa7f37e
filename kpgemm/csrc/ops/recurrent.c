/* An LSTM or a GRU; kpgemm/shared/ops/recurrent.py says what it computes. */
#include "driver/recur.h"
#include "formats/format.h"
#include "ops/heads.h"

enum { X, INPUT_WEIGHT, RECURRENT_WEIGHT };
enum { Y, FINAL_H, FINAL_C };

typedef struct {
  kp_recurrent_layer layer;
  size_t bias, lengths, initial_h, initial_c, mask; /* positions among the inputs; 0 if absent */
} recurrent;

static const char *const CELLS[KP_CELLS] = {"lstm", "gru", "gru-linear"};
static const char *const DIRECTIONS[KP_DIRECTIONS] = {"forward", "reverse", "bidirectional"};

/* Reads a weight's precision, and declares its input. */
static bool take_weight(const char **text, const char *prefix, size_t k, size_t n, kp_op *op,
                        kp_matrices *weight) {
  if (!kp_take(text, prefix)) return false;
  size_t row = 0;
  while (row < kp_precision_count && !kp_take_word(text, kp_precisions[row].name)) row++;
  if (row == kp_precision_count) return false;
  weight->format = (kp_format){.layout = KP_KN16, .precision = (kp_precision)row, .k = k, .n = n};
  kp_add_input(op, kp_stored_type(weight->format.precision));
  return kp_packed_bytes(&weight->format, &weight->matrix_bytes) == KP_OK;
}

static size_t take_input(const char **text, const char *word, kp_dtype dtype, kp_op *op) {
  if (!kp_take_word(text, word)) return 0;
  kp_add_input(op, dtype);
  return op->input_count - 1;
}

static size_t state_count(const kp_recurrent_layer *layer) {
  return layer->cell == KP_LSTM ? 2 : 1;
}

/* Reads the fields that only Keras's form has. */
static bool parse_keras(const char **text, kp_op *op) {
  recurrent *self = op->state;
  kp_recurrent_layer *layer = &self->layer;
  layer->keeps_last = kp_take_word(text, ",last");
  self->mask = take_input(text, ",mask=previous", KP_BOOL, op);
  layer->repeats_output = self->mask != 0;
  if (!self->mask) self->mask = take_input(text, ",mask=zeros", KP_BOOL, op);
  return layer->direction == KP_FORWARD && !self->lengths && self->initial_h &&
         (self->initial_c || layer->cell != KP_LSTM);
}

static bool parse(const char **text, kp_op *op) {
  recurrent *self = op->state;
  kp_recurrent_layer *layer = &self->layer;
  size_t cell = 0, direction = 0, features = 0, units = 0;
  if (op->version < 4 || !kp_take(text, ",cell=") || !kp_take_name(text, CELLS, KP_CELLS, &cell) ||
      !kp_take(text, ",direction=") || !kp_take_name(text, DIRECTIONS, KP_DIRECTIONS, &direction) ||
      !kp_take_size(text, ",features=", &features) || !kp_take_size(text, ",units=", &units)) {
    return false;
  }
  layer->cell = (kp_cell)cell;
  layer->direction = (kp_direction)direction;
  const size_t width = kp_gate_count(layer->cell) * units;
  const size_t part = width / kp_recurrent_parts(layer->cell);
  kp_add_input(op, KP_FLOAT32);
  if (!take_weight(text, ",input-precision=", features, width, op, &layer->input) ||
      !take_weight(text, ",recurrent-precision=", units, part, op, &layer->recurrent)) {
    return false;
  }
  self->bias = take_input(text, ",bias", KP_FLOAT32, op);
  self->lengths = take_input(text, ",lengths", KP_SINT32, op);
  self->initial_h = take_input(text, ",initial-h", KP_FLOAT32, op);
  if (layer->cell == KP_LSTM) self->initial_c = take_input(text, ",initial-c", KP_FLOAT32, op);
  layer->is_keras = kp_take_word(text, ",keras");
  if (layer->is_keras) return parse_keras(text, op);
  op->output_count = 1 + state_count(layer);
  return true;
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const kp_recurrent_layer *layer = &((const recurrent *)state)->layer;
  if (inputs[X].rank != 3 || layer->is_keras) return false; /* no host asks about that form */
  const int64_t steps = inputs[X].dims[0], batch = inputs[X].dims[1];
  const int64_t directions = (int64_t)kp_direction_count(layer->direction);
  const int64_t units = (int64_t)layer->recurrent.format.k;
  outputs[Y].shape = (kp_shape){4, {steps, directions, batch, units}};
  outputs[FINAL_H].shape = (kp_shape){3, {directions, batch, units}};
  if (layer->cell == KP_LSTM) outputs[FINAL_C].shape = outputs[FINAL_H].shape;
  return true;
}

static bool check_weight(const kp_tensor *packed, const kp_matrices *weight, size_t matrices,
                         kp_error *error) {
  const size_t values = matrices * weight->matrix_bytes / kp_dtype_bytes(packed->dtype);
  return kp_is_vector(packed, values) ||
         kp_fail(error, "a packed weight must be a flat array of %zu values", values);
}

/* Widens `batch` as broadcasting does. False if the input's `rows` clash with it. */
static bool join_batch(int64_t rows, int64_t *batch) {
  if (*batch == 1) *batch = rows;
  return rows == 1 || rows == *batch;
}

/* As in the loop that it stands for, any input may have one row for the whole batch. */
static bool plan_keras(const recurrent *op, kp_call *call, kp_error *error) {
  const kp_recurrent_layer *layer = &op->layer;
  const kp_tensor *inputs = call->inputs, *mask = &inputs[op->mask];
  const size_t units = layer->recurrent.format.k, states = state_count(layer);
  const size_t biases = kp_bias_count(layer), width = layer->input.format.n;
  const int64_t steps = inputs[X].dims[0], bias_dims[] = {(int64_t)biases, (int64_t)width};
  if (op->bias && !kp_has_shape(&inputs[op->bias], (kp_axes){biases, bias_dims + 2 - biases}))
    return kp_fail(error, "the bias must have shape (%s%zu)", biases == 2 ? "2, " : "", width);
  int64_t batch = inputs[X].dims[1];
  for (const kp_tensor *each = &inputs[op->initial_h]; each < &inputs[op->initial_h + states];
       each++) {
    if (each->rank != 2 || (size_t)each->dims[1] != units || !join_batch(each->dims[0], &batch))
      return kp_fail(error, "an initial state must have shape (batch, %zu)", units);
  }
  if (op->mask && (mask->rank != 3 || mask->dims[0] < steps || mask->dims[2] != 1 ||
                   !join_batch(mask->dims[1], &batch))) {
    return kp_fail(error, "the mask must have shape (steps, batch, 1)");
  }
  const int64_t rows = (layer->keeps_last ? 1 : steps) + (int64_t)states;
  call->outputs[Y].shape = (kp_shape){3, {rows, batch, (int64_t)units}};
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const recurrent *op = state;
  const kp_recurrent_layer *layer = &op->layer;
  const kp_tensor *inputs = call->inputs;
  const size_t features = layer->input.format.k, directions = kp_direction_count(layer->direction);
  if (inputs[X].rank != 3 || (size_t)inputs[X].dims[2] != features)
    return kp_fail(error, "x must have shape (steps, batch, %zu)", features);
  if (!check_weight(&inputs[INPUT_WEIGHT], &layer->input, directions, error) ||
      !check_weight(&inputs[RECURRENT_WEIGHT], &layer->recurrent,
                    directions * kp_recurrent_parts(layer->cell), error)) {
    return false;
  }
  if (layer->is_keras) return plan_keras(op, call, error);
  infer_shapes(state, inputs, call->outputs);
  const size_t batch = (size_t)inputs[X].dims[1], biases = 2 * layer->input.format.n;
  const int64_t bias_dims[] = {(int64_t)directions, (int64_t)biases};
  if (op->bias && !kp_has_shape(&inputs[op->bias], (kp_axes){2, bias_dims}))
    return kp_fail(error, "the bias must have shape (%zu, %zu)", directions, biases);
  if (op->lengths && !kp_is_vector(&inputs[op->lengths], batch))
    return kp_fail(error, "the sequences' lengths must have shape (%zu,)", batch);
  const kp_axes states = kp_axes_of(&call->outputs[FINAL_H].shape);
  if ((op->initial_h && !kp_has_shape(&inputs[op->initial_h], states)) ||
      (op->initial_c && !kp_has_shape(&inputs[op->initial_c], states))) {
    return kp_fail(error, "an initial state must have shape (%zu, %zu, %zu)", directions, batch,
                   layer->recurrent.format.k);
  }
  return true;
}

static const void *optional(const kp_call *call, size_t position) {
  return position ? call->inputs[position].data : NULL;
}

/* Keras's form has one output, which ends in the final states. */
static void point_into_keras(const recurrent *op, const kp_call *call, kp_recurrence *work) {
  const kp_tensor *inputs = call->inputs;
  const int64_t *dims = call->outputs[Y].shape.dims, batch = dims[1];
  const size_t state = (size_t)(batch * dims[2]);
  work->batch = (size_t)batch;
  work->broadcasts =
      (kp_broadcasts){inputs[X].dims[1] != batch, inputs[op->initial_h].dims[0] != batch,
                      op->initial_c && inputs[op->initial_c].dims[0] != batch,
                      op->mask && inputs[op->mask].dims[1] != batch};
  if (!batch) return;
  work->h = work->y + (((size_t)dims[0] - state_count(&op->layer)) * state);
  work->c = op->initial_c ? work->h + state : NULL;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const recurrent *op = state;
  const kp_recurrent_layer *layer = &op->layer;
  const kp_tensor *inputs = call->inputs;
  kp_recurrence work = {.layer = layer,
                        .steps = (size_t)inputs[X].dims[0],
                        .batch = (size_t)inputs[X].dims[1],
                        .x = inputs[X].data,
                        .input_weight = inputs[INPUT_WEIGHT].data,
                        .recurrent_weight = inputs[RECURRENT_WEIGHT].data,
                        .bias = optional(call, op->bias),
                        .initial_h = optional(call, op->initial_h),
                        .initial_c = optional(call, op->initial_c),
                        .lengths = optional(call, op->lengths),
                        .mask = optional(call, op->mask),
                        .y = call->outputs[Y].data};
  if (layer->is_keras) {
    point_into_keras(op, call, &work);
  } else {
    work.h = call->outputs[FINAL_H].data;
    work.c = layer->cell == KP_LSTM ? call->outputs[FINAL_C].data : NULL;
  }
  for (size_t row = 0; work.lengths && row < work.batch; row++) {
    if (work.lengths[row] < 0 || (size_t)work.lengths[row] > work.steps) return KP_BAD_LENGTH;
  }
  const char *arithmetic = NULL;
  const kp_status status = work.batch ? kp_recur(&work, call->executor, &arithmetic) : KP_OK;
  if (trace) {
    *trace = (kp_trace){CELLS[layer->cell], arithmetic,
                        work.steps * work.batch * kp_direction_count(layer->direction),
                        layer->input.format.k + layer->recurrent.format.k, layer->input.format.n};
  }
  return status;
}

const kp_op_kind kp_recurrent_kind = {"recurrent", sizeof(recurrent), parse,
                                      plan,        infer_shapes,      run};
