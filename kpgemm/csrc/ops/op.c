/* The table of op kinds, and the checks that all of them share. */
#include "base/machine.h"
#include "ops/kind.h"

extern const kp_op_kind kp_matmul_kind, kp_chain_kind;
extern const kp_op_kind kp_attention_kind, kp_gate_kind, kp_norm_kind, kp_rotary_kind;
extern const kp_op_kind kp_conv_kind, kp_pool_kind, kp_resize_kind;

/* Tags before version 3 name no kind, and are of the first. */
static const kp_op_kind *const KINDS[] = {
    &kp_matmul_kind, &kp_attention_kind, &kp_gate_kind,   &kp_norm_kind,  &kp_rotary_kind,
    &kp_conv_kind,   &kp_pool_kind,      &kp_resize_kind, &kp_chain_kind,
};

enum { NEWEST_VERSION = 4 };

static const kp_op_kind *take_kind(const char **text, int version) {
  if (version < 3) return KINDS[0];
  if (!kp_take(text, ",op=")) return NULL;
  for (size_t i = 0; i < sizeof KINDS / sizeof(const kp_op_kind *); i++) {
    if (kp_take_word(text, KINDS[i]->name)) return KINDS[i];
  }
  return NULL;
}

bool kp_op_parse(const kp_tags *tags, kp_op *op, kp_error *error) {
  *op = (kp_op){0};
  if (!tags->spec) return kp_fail(error, "an op needs a spec tag");
  const char *text = tags->spec;
  if (text[0] == 'v' && text[1] >= '1' && text[1] <= '0' + NEWEST_VERSION && text[2] == ',') {
    op->version = text[1] - '0';
    text += 2;
    op->kind = take_kind(&text, op->version);
  }
  if (!op->kind) {
    return kp_fail(error, "the tag '%.80s' is not of format version 1 to %d; upgrade annc-opt",
                   tags->spec, NEWEST_VERSION);
  }
  if (op->kind->parse(tags, &text, op) && *text == '\0') return true;
  if (!tags->rhs_format && !tags->lhs_format) {
    return kp_fail(error, "the tag '%.160s' is damaged, or lacks its layout", tags->spec);
  }
  return kp_fail(error, "the tag '%.130s' is damaged, or does not go with the layout '%.20s%.20s'",
                 tags->spec, tags->rhs_format ? tags->rhs_format : "",
                 tags->lhs_format ? tags->lhs_format : "");
}

bool kp_op_output_shape(const kp_op *op, const kp_tensor *inputs, size_t input_count,
                        kp_shape *output, kp_error *error) {
  if (input_count != op->input_count) {
    return kp_fail(error, "the op has %zu inputs, but its tag says %zu", input_count,
                   op->input_count);
  }
  size_t size = 0;
  for (size_t i = 0; i < input_count; i++) {
    if (inputs[i].dtype != op->input_types[i]) {
      return kp_fail(error, "input %zu has the wrong type for the op's tag", i);
    }
    if (inputs[i].rank > KP_MAX_RANK || !kp_count_values(kp_tensor_axes(&inputs[i]), &size)) {
      return kp_fail(error, "input %zu is too large, or has over %d axes", i, KP_MAX_RANK);
    }
  }
  return op->kind->output_shape(&op->state, inputs, output, error) &&
         (kp_count_values(kp_axes_of(output), &size) ||
          kp_fail(error, "the output would be too large"));
}

bool kp_op_infer_shape(const kp_op *op, const kp_shape *inputs, kp_shape *output) {
  return op->kind->infer_shape(&op->state, inputs, output);
}

bool kp_op_counts_rows(const kp_op *op, const kp_tensor *inputs, size_t axis) {
  return op->kind->counts_rows && op->kind->counts_rows(&op->state, inputs, axis);
}

bool kp_op_run(const kp_op *op, const kp_call *call, kp_error *error) {
  const double began = kp_trace_begin();
  kp_trace trace = {.layout = op->kind->name};
  const kp_status status =
      kp_isa() ? op->kind->run(&op->state, call, call->shape, began != 0 ? &trace : NULL)
               : KP_BAD_ISA;
  if (status != KP_OK) return kp_fail(error, "%s", kp_status_message(status));
  kp_trace_end(began, call->host, call->name, &trace);
  return true;
}
