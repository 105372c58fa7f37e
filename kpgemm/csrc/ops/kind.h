/* What a kind of op gives: one row of the table in op.c. */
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
  /* Reads the spec from the comma after the name, moving `text` on, into the zeroed op's state, and
   * declares each input with kp_add_input. False if the tags are damaged. */
  bool (*parse)(const kp_tags *tags, const char **text, kp_op *op);
  /* Checks everything about the inputs' shapes. Reads no data. */
  bool (*output_shape)(const void *state, const kp_tensor *inputs, kp_shape *output,
                       kp_error *error);
  /* As kp_op_infer_shape. Nothing has been checked, and faults are left for `output_shape`. */
  bool (*infer_shape)(const void *state, const kp_shape *inputs, kp_shape *output);
  /* As kp_op_counts_rows; NULL if no axis does. */
  bool (*counts_rows)(const void *state, const kp_tensor *inputs, size_t axis);
  /* `output_shape` has passed and given `shape`, which may be empty. `trace` is NULL unless a line
   * is to be printed. */
  kp_status (*run)(const void *state, const kp_call *call, const kp_shape *shape, kp_trace *trace);
} kp_op_kind;

static inline void kp_add_input(kp_op *op, kp_dtype dtype) {
  op->input_types[op->input_count++] = dtype;
}

/* The op's state as a pointer to the kind's own type. */
#define KP_STATE(op, type)                                                      \
  __extension__({                                                               \
    _Static_assert(sizeof(type) <= sizeof((op)->state), "too large for an op"); \
    (type *)&(op)->state;                                                       \
  })

#endif
