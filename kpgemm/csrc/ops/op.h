/* A tagged op as every host runs it: parse the tags, find the output's shape, run. Hosts know no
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

enum { KP_MAX_RANK = 32, KP_MAX_INPUTS = 13 };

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

/* Each ends in a zero byte, and is NULL if absent. kpgemm/_ops/ writes them. */
typedef struct {
  const char *rhs_format, *lhs_format, *spec;
} kp_tags;

/* Plain data: a host may copy it. The output is one float32 tensor. */
typedef struct {
  const struct kp_op_kind *kind;
  int version;
  size_t input_count;
  kp_dtype input_types[KP_MAX_INPUTS];
  union {
    uint64_t alignment;
    char bytes[512];
  } state; /* the kind's own */
} kp_op;

typedef struct {
  const kp_tensor *inputs;
  size_t input_count;
  float *output;               /* overlaps no input */
  const kp_executor *executor; /* or NULL */
  const kp_shape *shape;       /* what kp_op_output_shape gave for these very inputs */
  const char *host, *name;     /* for KPGEMM_VERBOSE; the op's name may be NULL */
} kp_call;

/* Where a function takes `error`, it describes the fault there and returns false. */

bool kp_op_parse(const kp_tags *tags, kp_op *op, kp_error *error);

/* Checks the inputs and gives the output's shape. Reads no data. */
bool kp_op_output_shape(const kp_op *op, const kp_tensor *inputs, size_t input_count,
                        kp_shape *output, kp_error *error);

/* The same from the op's `input_count` partly unknown shapes. False if even the rank is unknown. */
bool kp_op_infer_shape(const kp_op *op, const kp_shape *inputs, kp_shape *output);

/* Whether this axis of the first input only counts rows, so that padding along it cannot reach a
 * real row. The output then has the same axis. The inputs have been checked. */
bool kp_op_counts_rows(const kp_op *op, const kp_tensor *inputs, size_t axis);

/* Fills the output, and prints one KPGEMM_VERBOSE line. */
bool kp_op_run(const kp_op *op, const kp_call *call, kp_error *error);

#ifdef __cplusplus
}
#endif

#endif
