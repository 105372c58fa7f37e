/* A table of op kinds for testing the bindings, in place of ops/kinds.c. Its one op has what no
 * released op has yet: integer inputs, any count of outputs, and a large state.
 *
 * "v3,op=sample,outputs=N" takes float32 x (rows, N), int32 picks (n,) and int64 shifts (N,).
 * Output i has shape (n, i + 1), and is x[picks, :i + 1] + shifts[i] / 2^32 + i. */
#include "formats/format.h"
#include "ops/kind.h"

enum { X, PICKS, SHIFTS, MOST_OUTPUTS = 1000 };

typedef struct {
  size_t outputs;
  float offsets[MOST_OUTPUTS];
} sample;

static bool parse(const char **text, kp_op *op) {
  sample *self = op->state;
  kp_add_input(op, KP_FLOAT32);
  kp_add_input(op, KP_SINT32);
  kp_add_input(op, KP_SINT64);
  for (size_t i = 0; i < MOST_OUTPUTS; i++) self->offsets[i] = (float)i;
  if (!kp_take_number(text, ",outputs=", &self->outputs)) return false;
  op->output_count = self->outputs;
  return self->outputs >= 1 && self->outputs <= MOST_OUTPUTS;
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const sample *op = state;
  for (size_t i = 0; i < op->outputs && inputs[PICKS].rank == 1; i++) {
    outputs[i].shape = (kp_shape){2, {inputs[PICKS].dims[0], (int64_t)i + 1}};
  }
  return inputs[PICKS].rank == 1;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const sample *op = state;
  const kp_tensor *inputs = call->inputs;
  if (inputs[X].rank != 2 || (size_t)inputs[X].dims[1] != op->outputs ||
      !kp_is_vector(&inputs[SHIFTS], op->outputs) || !infer_shapes(state, inputs, call->outputs)) {
    return kp_fail(error, "an input has the wrong shape");
  }
  call->scratch_bytes = (size_t)inputs[PICKS].dims[0] * op->outputs * sizeof(float);
  return true;
}

/* The picked rows go through scratch. */
static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  (void)trace;
  const sample *op = state;
  const size_t count = (size_t)call->inputs[PICKS].dims[0], width = op->outputs;
  const int32_t *picks = call->inputs[PICKS].data;
  const int64_t *shifts = call->inputs[SHIFTS].data;
  const float *x = call->inputs[X].data;
  float *picked = call->scratch;
  if ((uintptr_t)picked % KP_CACHE_LINE) return KP_BAD_ARGUMENT;
  for (size_t at = 0; at < count * width; at++) {
    if ((uint64_t)picks[at / width] >= (uint64_t)call->inputs[X].dims[0]) return KP_BAD_SIZE;
    picked[at] = x[((size_t)picks[at / width] * width) + (at % width)];
  }
  for (size_t i = 0; i < width; i++) {
    for (size_t at = 0; at < count * (i + 1); at++) {
      call->outputs[i].data[at] = picked[(at / (i + 1) * width) + (at % (i + 1))] +
                                  ((float)shifts[i] * 0x1p-32F) + op->offsets[i];
    }
  }
  return KP_OK;
}

static const kp_op_kind NO_PRODUCT = {.name = "none"};
static const kp_op_kind SAMPLE = {"sample", sizeof(sample), parse, plan, infer_shapes, run};
const kp_op_kind *const kp_op_kinds[] = {&NO_PRODUCT, &SAMPLE, NULL};

/* Without precisions, no kernel needs to be compiled. */
const kp_precision_row kp_precisions[1];
const size_t kp_precision_count = 0;
