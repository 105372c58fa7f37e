/* The checks that all kinds of op share. */
#include <stdlib.h>

#include "base/machine.h"
#include "formats/format.h"
#include "ops/kind.h"

enum { NEWEST_VERSION = 4 };

/* Reads the start of a spec. NULL if this release does not know the version or the kind. */
static const kp_op_kind *take_kind(const char **text, int *version) {
  const char *spec = *text;
  if (spec[0] != 'v' || spec[1] < '1' || spec[1] > '0' + NEWEST_VERSION || spec[2] != ',')
    return NULL;
  *version = spec[1] - '0';
  *text += 2;
  if (*version < 3) return kp_op_kinds[0];
  if (!kp_take(text, ",op=")) return NULL;
  const kp_op_kind *const *kind = kp_op_kinds;
  while (*kind && !kp_take_word(text, (*kind)->name)) kind++;
  return *kind;
}

static bool take_layout(const kp_tags *tags, kp_layout *layout) {
  if (!tags->rhs_format == !tags->lhs_format) return false;
  const char *text = tags->rhs_format ? tags->rhs_format : tags->lhs_format;
  size_t position = 0;
  if (!kp_take_name(&text, kp_layout_names, KP_LAYOUTS, &position) || *text) return false;
  *layout = (kp_layout)position;
  return (*layout == KP_K4M4) == !tags->rhs_format;
}

static bool parse_fields(const kp_tags *tags, const char *text, kp_op *op, kp_error *error) {
  const bool has_layout = tags->rhs_format || tags->lhs_format;
  const bool layout_fits =
      op->kind == kp_op_kinds[0] ? take_layout(tags, &op->layout) : !has_layout;
  if (layout_fits && op->kind->parse(&text, op) && !*text) return true;
  if (!has_layout)
    return kp_fail(error, "the tag '%.160s' is damaged, or lacks its layout", tags->spec);
  return kp_fail(error, "the tag '%.130s' is damaged, or does not go with the layout '%.20s%.20s'",
                 tags->spec, tags->rhs_format ? tags->rhs_format : "",
                 tags->lhs_format ? tags->lhs_format : "");
}

kp_op *kp_op_parse(const kp_tags *tags, kp_error *error) {
  const char *text = tags->spec;
  int version = 0;
  const kp_op_kind *kind = text ? take_kind(&text, &version) : NULL;
  kp_op *op = kind ? calloc(1, sizeof *op + kind->state_bytes) : NULL;
  if (op) {
    *op = (kp_op){.kind = kind, .version = version, .output_count = 1, .state = op + 1};
    if (parse_fields(tags, text, op, error)) return op;
    free(op);
  } else if (kind) {
    kp_describe(error, "out of memory");
  } else if (text) {
    kp_describe(error, "the tag '%.80s' is not of format version 1 to %d; upgrade annc-opt",
                tags->spec, NEWEST_VERSION);
  } else {
    kp_describe(error, "an op needs a spec tag");
  }
  return NULL;
}

bool kp_op_plan(const kp_op *op, kp_call *call, kp_error *error) {
  if (call->input_count != op->input_count) {
    return kp_fail(error, "the op has %zu inputs, but its tag says %zu", call->input_count,
                   op->input_count);
  }
  if (call->output_count != op->output_count) {
    return kp_fail(error, "the op has %zu outputs, but its tag says %zu", call->output_count,
                   op->output_count);
  }
  size_t size = 0;
  for (size_t i = 0; i < op->input_count; i++) {
    const kp_tensor *input = &call->inputs[i];
    if (input->dtype != op->input_types[i]) {
      return kp_fail(error, "input %zu has the wrong type for the op's tag", i);
    }
    if (input->rank > KP_MAX_RANK || !kp_count_values(kp_tensor_axes(input), &size)) {
      return kp_fail(error, "input %zu is too large, or has over %d axes", i, KP_MAX_RANK);
    }
  }
  call->scratch_bytes = call->row_axes = 0;
  if (!op->kind->plan(op->state, call, error)) return false;
  for (size_t i = 0; i < op->output_count; i++) {
    if (!kp_count_values(kp_axes_of(&call->outputs[i].shape), &size)) {
      return kp_fail(error, "the output would be too large");
    }
  }
  return true;
}

bool kp_op_infer_shapes(const kp_op *op, const kp_tensor *inputs, kp_result *outputs) {
  return op->kind->infer_shapes(op->state, inputs, outputs);
}

bool kp_op_run(const kp_op *op, const kp_call *call, kp_error *error) {
  const double began = kp_trace_begin();
  kp_trace trace = {.layout = op->kind->name};
  kp_status status = KP_NO_MEMORY;
  if (call->scratch || !call->scratch_bytes) {
    status = kp_isa() ? op->kind->run(op->state, call, began != 0 ? &trace : NULL) : KP_BAD_ISA;
  }
  if (status != KP_OK) return kp_fail(error, "%s", kp_status_message(status));
  kp_trace_end(began, call->host, call->name, &trace);
  return true;
}
