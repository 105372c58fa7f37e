/* A tagged op as every host runs it: parse the tags, check the inputs, broadcast, multiply.
 * Tags and shapes come from an untrusted model, so nothing is read before it is checked. */
#ifndef KPGEMM_CORE_OP_H
#define KPGEMM_CORE_OP_H

#include <stdint.h>

#include "kpgemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { KP_MAX_RANK = 32 };

typedef struct {
  char text[256];
} kp_error;

typedef struct {
  size_t rank;
  int64_t dims[KP_MAX_RANK];
} kp_shape;

typedef enum { KP_OTHER_TYPE, KP_FLOAT32, KP_FLOAT16, KP_BFLOAT16 } kp_dtype;

/* Dense and row-major. `dims` is the host's own array, of any rank. */
typedef struct {
  kp_dtype dtype;
  size_t rank;
  const int64_t *dims;
  const void *data;
} kp_tensor;

/* Plain data: a host may copy it. kpgemm/_op.py writes the tags and describes their meaning. */
typedef struct {
  kp_format format;
  kp_activation activation;
  kp_shape stack;
  bool transposed, has_bias, has_residual;
  bool takes_sizes; /* from one more input, of shape (0, *stack, k, n); those above are unset */
} kp_op;

/* Each function returns false after describing the fault in `error`. */

/* The tags end in a zero byte; an absent one is NULL. Exactly one format tag must be present. */
bool kp_op_parse(const char *rhs_format, const char *lhs_format, const char *spec, kp_op *op,
                 kp_error *error);

/* Checks the inputs (x, weight[, bias][, residual][, sizes]) and gives the output's shape. Reads no
 * data. */
bool kp_op_output_shape(const kp_op *op, const kp_tensor *inputs, size_t input_count,
                        kp_shape *output, kp_error *error);

/* Checks the inputs again, then fills `output`, which has the shape given above and overlaps no
 * input. Prints one KPGEMM_VERBOSE line that names `host`. `executor` may be NULL. */
bool kp_op_run(const kp_op *op, const kp_tensor *inputs, size_t input_count, float *output,
               const kp_executor *executor, const char *host, kp_error *error);

#ifdef __cplusplus
}
#endif

#endif
