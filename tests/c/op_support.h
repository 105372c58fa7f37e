/* Runs a tagged op on tensors between guard pages, for the tests of op kinds. */
#ifndef KPGEMM_TESTS_OP_SUPPORT_H
#define KPGEMM_TESTS_OP_SUPPORT_H

#include <math.h>
#include <string.h>

#include "ops/shapes.h"
#include "support.h"

typedef struct {
  char spec[512];
  size_t count;
  kp_shape shapes[KP_MAX_INPUTS];
  guarded buffers[KP_MAX_INPUTS];
  kp_tensor inputs[KP_MAX_INPUTS];
  kp_shape shape; /* the output's */
  guarded output;
} op_case;

#define SPELL(c, ...) \
  (void)snprintf((c)->spec + strlen((c)->spec), sizeof(c)->spec - strlen((c)->spec), __VA_ARGS__)

#define ANY_OF(array) (array)[random_below(sizeof(array) / sizeof *(array))]

static inline unsigned bits_of(float value) {
  unsigned bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* Floats are quarters from -2 to 2, whose products add up exactly, and bools are false. */
static inline void *add_input(op_case *c, kp_dtype dtype, kp_shape shape) {
  const size_t at = c->count++, values = kp_values(kp_axes_of(&shape));
  c->shapes[at] = shape;
  c->buffers[at] = guarded_new(values * kp_dtype_bytes(dtype));
  c->inputs[at] = (kp_tensor){dtype, shape.rank, c->shapes[at].dims, c->buffers[at].data};
  for (size_t i = 0; i < values && dtype == KP_FLOAT32; i++) {
    ((float *)c->buffers[at].data)[i] = ((float)random_below(17) - 8) / 4;
  }
  return c->buffers[at].data;
}

static inline void run_tasks_backwards(void *host, size_t count, kp_task task, void *arg) {
  (void)host;
  while (count--) task(arg, count);
}

/* Runs the op alone and as many tasks, which must give the same bits. */
static inline const float *run_case(op_case *c) {
  kp_error error;
  kp_op *op = kp_op_parse(&(kp_tags){.spec = c->spec}, &error);
  kp_result result, inferred;
  kp_call call = {c->inputs, c->count, &result, 1, .host = "test"};
  CHECK(op && kp_op_plan(op, &call, &error), "%s: %s", c->spec, error.text);
  c->shape = result.shape;
  CHECK(kp_op_infer_shapes(op, c->inputs, &inferred) && inferred.shape.rank == c->shape.rank &&
            !memcmp(inferred.shape.dims, c->shape.dims, c->shape.rank * sizeof *c->shape.dims),
        "%s: the inferred shape differs", c->spec);
  const size_t values = kp_values(kp_axes_of(&c->shape));
  const kp_executor executor = {.run = run_tasks_backwards, .threads = 2 + random_below(6)};
  const guarded shared = guarded_new(values * sizeof(float));
  c->output = guarded_new(values * sizeof(float));
  memset(c->output.data, 0x55, values * sizeof(float));
  const guarded scratch = guarded_new(call.scratch_bytes);
  call.scratch = scratch.data;
  result.data = c->output.data;
  CHECK(kp_op_run(op, &call, &error), "%s", error.text);
  result.data = shared.data;
  call.executor = &executor;
  CHECK(kp_op_run(op, &call, &error), "%s", error.text);
  CHECK(!memcmp(shared.data, c->output.data, values * sizeof(float)), "%s: threads change the bits",
        c->spec);
  guarded_free(shared);
  guarded_free(scratch);
  free(op);
  return c->output.data;
}

static inline void free_case(const op_case *c) {
  for (size_t i = 0; i < c->count; i++) guarded_free(c->buffers[i]);
  guarded_free(c->output);
}

/* NaN and the infinities count as one answer, since the order of a sum decides between them. */
static inline bool is_close(float got, double expected, double tolerance) {
  return isfinite(expected) ? fabs(got - expected) <= tolerance * (1 + fabs(expected))
                            : !isfinite(got);
}

#endif
