/* A tagged op as every host runs it: parse the tags, plan, run. Hosts know no
 * kind of op. Tags and shapes come from an untrusted model, so nothing is read before it is
 * checked. */
#ifndef KPGEMM_OPS_OP_H
#define KPGEMM_OPS_OP_H

#include <stdint.h>

#include "base/types.h"
#include "kpgemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { KP_MAX_RANK = 32, KP_MAX_INPUTS = 16 };

typedef struct {
  size_t rank;
  int64_t dims[KP_MAX_RANK];
} kp_shape;

/* Before a model runs, a size may be unknown. Sizes below KP_UNKNOWN are unknown too, but named:
 * equal numbers stand for equal sizes. A shape of rank 0 stands for an unknown rank. */
enum { KP_UNKNOWN = -1 };

/* Dense and row-major. `dims` is the host's own array, of any rank. */
typedef struct {
  kp_dtype dtype;
  size_t rank;
  const int64_t *dims;
  const void *data;
} kp_tensor;

/* Each ends in a zero byte, and is NULL if absent. kpgemm/shared/ops/ writes them. */
typedef struct {
  const char *rhs_format, *lhs_format, *spec;
} kp_tags;

typedef struct {
  const struct kp_op_kind *kind;
  int version;
  kp_layout layout; /* of a product's weight; the tags of other kinds name none */
  size_t input_count, output_count;
  kp_dtype input_types[KP_MAX_INPUTS];
  void *state; /* the kind's own, of any size; it is freed with the op */
} kp_op;

/* An output: float32, dense and row-major. It overlaps no other tensor, except that a decoder's
 * present cache may be its past one. */
typedef struct {
  kp_shape shape;
  float *data;
} kp_result;

/* One run of an op. The host gives the inputs and an array for the results, and asks for a plan.
 * It then lends the memory that the plan calls for: each result's data, and the scratch. */
typedef struct {
  const kp_tensor *inputs;
  size_t input_count;
  kp_result *outputs;
  size_t output_count;
  const char *host, *name;     /* for KPGEMM_VERBOSE; the op's name may be NULL */
  const kp_executor *executor; /* or NULL */
  void *scratch;               /* shared by the op's tasks; it starts on a cache line */
  /* The rest of the plan. */
  size_t scratch_bytes;
  /* A bit for each axis of the first input that only counts rows, so that padding along it cannot
   * reach a real row. Every output has the same axis. */
  uint64_t row_axes;
} kp_call;

/* Where a function takes `error`, it describes the fault there and returns false or NULL. */

/* The caller releases the op with free(). */
kp_op *kp_op_parse(const kp_tags *tags, kp_error *error);

/* Checks the inputs, and fills in the outputs' shapes and the rest of the plan. It reads no data,
 * except for the one number that gives the length of a decoder's cache. */
bool kp_op_plan(const kp_op *op, kp_call *call, kp_error *error);

/* The outputs' shapes, from inputs whose shapes are partly unknown. False if even a rank is. */
bool kp_op_infer_shapes(const kp_op *op, const kp_tensor *inputs, kp_result *outputs);

/* Fills the outputs of a call that was planned, and prints one KPGEMM_VERBOSE line. */
bool kp_op_run(const kp_op *op, const kp_call *call, kp_error *error);

#ifdef __cplusplus
}
#endif

#endif
