/* A tampered op of any kind: any tags and any shapes either are refused or run within their
 * buffers. The input is a few bytes of choices, then the spec. Sizes are drawn from the numbers in
 * the spec and from those that refusals name, so that the fuzzer gets past the checks too. */
#include <ctype.h>
#include <string.h>

#include "ops/shapes.h"
#include "support.h"

enum { CHOICES = 112, MOST_VALUES = 1 << 14, MOST_AXES = 5, MOST_SIZES = 32, REPAIRS = 4 };

static const uint8_t *choice;
static int32_t lengths[KP_MAX_INPUTS]; /* what each int32 input is filled with */

typedef struct {
  size_t count;
  int64_t values[MOST_SIZES];
} size_list;

static void collect_numbers(const char *text, size_list *sizes) {
  for (char *end = NULL; *text && sizes->count < MOST_SIZES; text = end) {
    end = (char *)text + 1;
    if (isdigit((unsigned char)*text)) sizes->values[sizes->count++] = strtoll(text, &end, 10);
  }
}

static int64_t some_size(const size_list *sizes) {
  static const int64_t hostile[] = {0, 1, -1, 3, INT64_MAX, INT64_MIN, 1LL << 32, 1LL << 60};
  const uint8_t byte = *choice++;
  if (byte >= 248) return hostile[byte - 248];
  return byte >= 128 || !sizes->count ? byte % 20 : sizes->values[byte % sizes->count];
}

/* Exactly as large as the shape says, so that the sanitizer sees any read past it. */
static void *allocate(size_t rank, const int64_t *dims, size_t element) {
  double values = 1;
  for (size_t i = 0; i < rank; i++) values *= (double)dims[i];
  return values <= MOST_VALUES ? calloc((size_t)values, element) : NULL;
}

/* Gives the inputs shapes that the op accepts, if the choices and a few repairs lead to some. */
static bool find_shapes(const kp_op *op, const char *spec, kp_tensor *inputs, kp_shape *shapes,
                        kp_call *call) {
  size_list sizes = {0};
  collect_numbers(spec, &sizes);
  for (size_t i = 0; i < KP_MAX_INPUTS; i++) {
    const kp_dtype dtype = *choice < 248 ? op->input_types[i] : (kp_dtype)(*choice % KP_DTYPES);
    shapes[i].rank = *choice++ % (MOST_AXES + 1);
    for (size_t axis = 0; axis < MOST_AXES; axis++) shapes[i].dims[axis] = some_size(&sizes);
    lengths[i] = (int32_t)shapes[i].dims[MOST_AXES - 1];
    const void *data = dtype == KP_SINT32 ? &lengths[i] : NULL;
    inputs[i] = (kp_tensor){dtype, shapes[i].rank, shapes[i].dims, data};
  }
  kp_error error;
  for (int repair = 0; !kp_op_plan(op, call, &error); repair++) {
    sizes.count = 0;
    collect_numbers(error.text, &sizes);
    if (repair == REPAIRS || !sizes.count) return false;
    kp_shape *shape = &shapes[*choice++ % KP_MAX_INPUTS];
    if (shape->rank) shape->dims[shape->rank - 1] = sizes.values[sizes.count - 1];
  }
  return true;
}

static void run(const kp_op *op, const char *spec) {
  kp_shape shapes[KP_MAX_INPUTS];
  kp_tensor inputs[KP_MAX_INPUTS];
  kp_result outputs[op->output_count], inferred[op->output_count];
  const size_t count = *choice < 248 ? op->input_count : *choice % (KP_MAX_INPUTS + 1U);
  choice++;
  kp_call call = {inputs, count, outputs, op->output_count, .host = "fuzz"};
  const bool valid = find_shapes(op, spec, inputs, shapes, &call);
  const bool claimed = kp_op_infer_shapes(op, inputs, inferred);
  if (!valid) return;
  bool small = true;
  for (size_t n = 0; n < op->output_count; n++) {
    const kp_shape *shape = &outputs[n].shape, *claim = &inferred[n].shape;
    CHECK(!claimed || claim->rank == shape->rank, "%s", spec);
    for (size_t i = 0; claimed && i < shape->rank; i++) {
      CHECK(claim->dims[i] < 0 || claim->dims[i] == shape->dims[i], "%s", spec);
    }
    outputs[n].data = allocate(shape->rank, shape->dims, sizeof(float));
    small &= outputs[n].data != NULL;
  }
  for (size_t i = 0; i < count; i++) {
    void *data = allocate(inputs[i].rank, inputs[i].dims, kp_dtype_bytes(inputs[i].dtype));
    const size_t filled =
        data && inputs[i].dtype == KP_SINT32 ? kp_values(kp_tensor_axes(&inputs[i])) : 0;
    for (size_t at = 0; at < filled; at++) ((int32_t *)data)[at] = lengths[i];
    inputs[i].data = data;
    small &= data != NULL;
  }
  kp_error error;
  call.scratch = small && call.scratch_bytes ? malloc(call.scratch_bytes) : NULL;
  if (small && !kp_op_run(op, &call, &error))
    CHECK(!strcmp(error.text, kp_status_message(KP_BAD_LENGTH)), "%s", error.text);
  free(call.scratch);
  for (size_t i = 0; i < count; i++) free((void *)inputs[i].data);
  for (size_t n = 0; n < op->output_count; n++) free(outputs[n].data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < CHOICES) return 0;
  char *spec = strndup((const char *)data + CHOICES, size - CHOICES);
  const char *tags[] = {NULL, "kn4", "k4m4", "kn16", spec};
  choice = data + 2;
  kp_error error;
  kp_op *op = kp_op_parse(&(kp_tags){tags[data[0] % 5], tags[data[1] % 5], spec}, &error);
  if (op) {
    run(op, spec);
  } else {
    CHECK(error.text[0] && !strchr(error.text, '\n'), "an error is one line");
  }
  free(op);
  free(spec);
  return 0;
}
