/* What a kind of op gives: one row of the table in kinds.c. */
#ifndef KPGEMM_OPS_KIND_H
#define KPGEMM_OPS_KIND_H

#include "base/error.h"
#include "base/trace.h"
#include "ops/op.h"
#include "ops/shapes.h"
#include "ops/tags.h"

/* `state` is what `parse` left in the op. The inputs have the count and the types that it declared,
 * at most KP_MAX_RANK axes, no negative size, and at most KP_MOST_VALUES values. */
typedef struct kp_op_kind {
  const char *name; /* in the spec tag: v3,op=NAME */
  size_t state_bytes;
  /* Reads the spec from the comma after the name, moving `text` on, into the op's zeroed state.
   * Declares each input with kp_add_input, and sets `output_count` unless that is 1. False if the
   * spec is damaged. */
  bool (*parse)(const char **text, kp_op *op);
  /* As kp_op_plan: it checks everything about the inputs' shapes. */
  bool (*plan)(const void *state, kp_call *call, kp_error *error);
  /* As kp_op_infer_shapes. Nothing has been checked, and faults are left for `plan`. */
  bool (*infer_shapes)(const void *state, const kp_tensor *inputs, kp_result *outputs);
  /* An output may be empty. `trace` is NULL unless a line is to be printed. */
  kp_status (*run)(const void *state, const kp_call *call, kp_trace *trace);
} kp_op_kind;

/* Ends in NULL. The first is the product, which is what tags before version 3 mean. */
extern const kp_op_kind *const kp_op_kinds[];

static inline void kp_add_input(kp_op *op, kp_dtype dtype) {
  op->input_types[op->input_count++] = dtype;
}

/* For `row_axes`. */
static inline uint64_t kp_all_but_last_axis(const kp_tensor *x) {
  return (((uint64_t)1 << x->rank) - 1) >> 1;
}

#endif
