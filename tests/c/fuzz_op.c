/* A tampered op: any tags and any shapes either are refused or run within their buffers. The
 * input is a few bytes of choices, then the spec. Each choice is mostly the valid one, so that
 * the fuzzer gets past the checks too. */
#include <string.h>

#include "core/format.h"
#include "core/op.h"
#include "support.h"

enum { CHOICES = 64, MOST_VALUES = 1 << 14, MOST_AXES = 5, INPUTS = 5 };

static const uint8_t *choice;

static int64_t mostly(int64_t valid) {
  static const int64_t hostile[] = {0, 1, -1, 3, INT64_MAX, INT64_MIN, 1LL << 32, 1LL << 60};
  uint8_t byte = *choice++;
  return byte < 248 ? valid : hostile[byte - 248];
}

/* Exactly as large as the shape says, so that the sanitizer sees any read past it. */
static void *allocate(size_t rank, const int64_t *dims, size_t element) {
  double values = 1;
  for (size_t i = 0; i < rank; i++) values *= (double)dims[i];
  return values <= MOST_VALUES ? calloc((size_t)values, element) : NULL;
}

/* The sizes that the inputs are made to fit: the tag's, or some for the last input to give. */
static kp_op with_some_sizes(kp_op op) {
  if (!op.takes_sizes) return op;
  op.format.k = *choice++ % 20;
  op.format.n = *choice++ % 40;
  op.stack = (kp_shape){*choice++ % 3, {2, 3}};
  return op;
}

static size_t describe_inputs(const kp_op *op, kp_tensor *inputs, int64_t dims[INPUTS][MOST_AXES]) {
  size_t bytes = 0, element = kp_element_bytes(op->format.precision);
  CHECK(kp_packed_bytes(&op->format, &bytes) == KP_OK, "a parsed format has a size");
  uint64_t values = bytes / element;
  for (size_t i = 0; i < op->stack.rank; i++) values *= (uint64_t)op->stack.dims[i];
  for (size_t i = 0; i < INPUTS; i++) {
    inputs[i] = (kp_tensor){KP_FLOAT32, *choice++ % (MOST_AXES + 1), dims[i], NULL};
    for (size_t axis = 0; axis < MOST_AXES; axis++) dims[i][axis] = mostly(*choice % 20);
  }
  size_t rank = inputs[0].rank, back = 1 + (*choice++ % 2);
  if (rank >= back) dims[0][rank - back] = mostly((int64_t)op->format.k);
  inputs[1].rank = mostly(1) & 3;
  inputs[1].dtype = (kp_dtype)(*choice++ % 4);
  dims[1][0] = mostly((int64_t)values);
  if (op->has_bias) {
    inputs[2].rank = mostly(1) & 3;
    dims[2][0] = mostly((int64_t)op->format.n);
  }
  size_t count = 2 + (size_t)op->has_bias + op->has_residual;
  if (op->takes_sizes) {
    int64_t *size = dims[count];
    inputs[count++].rank = (size_t)mostly(3 + (int64_t)op->stack.rank) % (MOST_AXES + 1);
    *size++ = mostly(0);
    for (size_t i = 0; i < op->stack.rank; i++) *size++ = mostly(op->stack.dims[i]);
    *size++ = mostly((int64_t)op->format.k);
    *size = mostly((int64_t)op->format.n);
  }
  return (size_t)mostly((int64_t)count) % (INPUTS + 1);
}

static void run(const kp_op *op) {
  int64_t dims[INPUTS][MOST_AXES];
  kp_tensor inputs[INPUTS];
  const kp_op sized = with_some_sizes(*op);
  size_t count = describe_inputs(&sized, inputs, dims);
  kp_shape shape;
  kp_error error;
  if (!kp_op_output_shape(op, inputs, count, &shape, &error)) return;
  float *output = allocate(shape.rank, shape.dims, sizeof *output);
  bool small = output != NULL;
  for (size_t i = 0; i < count; i++) {
    inputs[i].data = allocate(inputs[i].rank, dims[i], inputs[i].dtype == KP_FLOAT32 ? 4 : 2);
    small &= inputs[i].data != NULL;
  }
  if (small) CHECK(kp_op_run(op, inputs, count, output, NULL, "fuzz", &error), "%s", error.text);
  for (size_t i = 0; i < count; i++) free((void *)inputs[i].data);
  free(output);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < CHOICES) return 0;
  char *spec = strndup((const char *)data + CHOICES, size - CHOICES);
  const char *tags[] = {NULL, "kn4", "k4m4", "kn16", spec};
  choice = data + 2;
  kp_op op;
  kp_error error;
  if (kp_op_parse(tags[data[0] % 5], tags[data[1] % 5], spec, &op, &error)) {
    run(&op);
  } else {
    CHECK(error.text[0] && !strchr(error.text, '\n'), "an error is one line");
  }
  free(spec);
  return 0;
}
