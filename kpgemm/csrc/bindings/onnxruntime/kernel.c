#include "kernel.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/scratch.h"
#include "pool.h"
#include "types.h"

typedef struct {
  kp_dtype dtype;
  kp_shape shape;
} tensor_type;

typedef struct {
  const kp_ort *ort;
  kp_op *op;
  kp_ort_census census;
  /* Asking for a shape allocates, so that of a constant input is read once. */
  bool is_constant[KP_MAX_INPUTS];
  tensor_type constant_types[KP_MAX_INPUTS];
  char name[];
} kernel;

static OrtStatus *refuse(const kp_ort *ort, const char *message) {
  return ort->CreateStatus(ORT_INVALID_ARGUMENT, message);
}

static OrtStatus *read_type_info(const kp_ort *ort, const OrtTensorTypeAndShapeInfo *info,
                                 tensor_type *type) {
  ONNXTensorElementDataType element;
  RETURN_IF_FAILED(ort->GetTensorElementType(info, &element));
  type->dtype = kp_dtype_in(KP_IN_ONNX, (int)element);
  RETURN_IF_FAILED(ort->GetDimensionsCount(info, &type->shape.rank));
  if (type->shape.rank > KP_MAX_RANK)
    return refuse(ort, "an input has more axes than KPGEMM takes");
  return ort->GetDimensions(info, type->shape.dims, type->shape.rank);
}

static OrtStatus *read_type(const kp_ort *ort, const OrtValue *value, tensor_type *type) {
  OrtTensorTypeAndShapeInfo *info;
  RETURN_IF_FAILED(ort->GetTensorTypeAndShape(value, &info));
  OrtStatus *status = read_type_info(ort, info, type);
  ort->ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

/* As read_type, without allocating. */
static OrtStatus *borrow_type(const kp_ort *ort, const OrtValue *value, const void *data,
                              kp_tensor *tensor) {
  ONNXTensorElementDataType element;
  RETURN_IF_FAILED(ort->GetTensorElementTypeAndShapeDataReference(value, &element, &tensor->dims,
                                                                  &tensor->rank));
  tensor->dtype = kp_dtype_in(KP_IN_ONNX, (int)element);
  tensor->data = data;
  return NULL;
}

/* NULL if the input is no constant, or if the node has no such input. */
static const OrtValue *constant_input(const kp_ort *ort, const OrtKernelInfo *info, size_t index) {
  int is_constant = 0;
  const OrtValue *value;
  OrtStatus *status = ort->KernelInfoGetConstantInput_tensor(info, index, &is_constant, &value);
  return succeeded(ort, status) && is_constant ? value : NULL;
}

static bool read_tag(const kp_ort *ort, const void *info, const char *name, char *text,
                     size_t size) {
  return succeeded(ort, ort->KernelInfoGetAttribute_string(info, name, text, &size));
}

OrtStatus *kp_ort_create_kernel(const OrtCustomOp *type, const OrtApi *api,
                                const OrtKernelInfo *info, void **created) {
  (void)api;
  const kp_ort *ort = ((const kp_ort_type *)type)->ort;
  size_t name_size = 0;
  RETURN_IF_FAILED(ort->KernelInfo_GetNodeName(info, NULL, &name_size));
  kp_error error;
  kp_op *op = kp_ort_read_tags(read_tag, info, (const kp_ort_type *)type, &error);
  if (!op) return refuse(ort, error.text);
  kernel *self = calloc(1, sizeof *self + name_size + 1);
  if (!self) {
    free(op);
    return ort->CreateStatus(ORT_FAIL, kp_status_message(KP_NO_MEMORY));
  }
  self->ort = ort;
  self->op = op;
  (void)succeeded(ort, ort->KernelInfo_GetNodeName(info, self->name, &name_size));
  for (size_t i = 0; i < op->input_count; i++) {
    const OrtValue *value = constant_input(ort, info, i);
    self->is_constant[i] = value && succeeded(ort, read_type(ort, value, &self->constant_types[i]));
  }
  *created = self;
  return NULL;
}

OrtStatus *kp_ort_check_guard(const OrtCustomOp *type, const OrtApi *api, const OrtKernelInfo *info,
                              void **created) {
  (void)api;
  const kp_ort *ort = ((const kp_ort_type *)type)->ort;
  *created = NULL;
  for (size_t i = 0; constant_input(ort, info, i); i++) {
    tensor_type given;
    RETURN_IF_FAILED(read_type(ort, constant_input(ort, info, i), &given));
    if (given.shape.rank && !given.shape.dims[0]) continue;
    char name[128] = "a weight"; /* which stays if its name is longer */
    (void)succeeded(ort, ort->KernelInfo_GetInputName(info, i, name, &(size_t){sizeof name}));
    kp_error error;
    kp_describe(&error, "annc-opt packed or folded %s: optimize with --exclude to override it",
                name);
    return refuse(ort, error.text);
  }
  return NULL;
}

/* `tensor` may point into `scratch`. */
static OrtStatus *read_input(const kernel *self, const OrtKernelContext *context, size_t index,
                             tensor_type *scratch, kp_tensor *tensor) {
  const kp_ort *ort = self->ort;
  const OrtValue *value;
  RETURN_IF_FAILED(ort->KernelContext_GetInput(context, index, &value));
  if (!value) return refuse(ort, "an input is missing");
  void *data;
  RETURN_IF_FAILED(ort->GetTensorMutableData((OrtValue *)value, &data));
  const tensor_type *type = &self->constant_types[index];
  if (!self->is_constant[index]) {
    if (ort->GetTensorElementTypeAndShapeDataReference)
      return borrow_type(ort, value, data, tensor);
    RETURN_IF_FAILED(read_type(ort, value, scratch));
    type = scratch;
  }
  *tensor = (kp_tensor){type->dtype, type->shape.rank, type->shape.dims, data};
  return NULL;
}

static OrtStatus *allocate(const kp_ort *ort, OrtKernelContext *context, size_t index,
                           kp_result *output) {
  OrtValue *value;
  RETURN_IF_FAILED(
      ort->KernelContext_GetOutput(context, index, output->shape.dims, output->shape.rank, &value));
  if (!value) return refuse(ort, "an output is missing");
  return ort->GetTensorMutableData(value, (void **)&output->data);
}

OrtStatus *kp_ort_compute(void *state, OrtKernelContext *context) {
  kernel *self = state;
  const kp_ort *ort = self->ort;
  tensor_type types[KP_MAX_INPUTS];
  kp_tensor inputs[KP_MAX_INPUTS];
  kp_result outputs[self->op->output_count];
  kp_call call = {.inputs = inputs, .outputs = outputs, .host = "onnxruntime", .name = self->name};
  RETURN_IF_FAILED(ort->KernelContext_GetInputCount(context, &call.input_count));
  RETURN_IF_FAILED(ort->KernelContext_GetOutputCount(context, &call.output_count));
  if (call.input_count > KP_MAX_INPUTS) return refuse(ort, "the op has too many inputs");
  for (size_t i = 0; i < call.input_count; i++) {
    RETURN_IF_FAILED(read_input(self, context, i, &types[i], &inputs[i]));
  }
  kp_error error;
  if (!kp_op_plan(self->op, &call, &error)) return refuse(ort, error.text);
  for (size_t i = 0; i < call.output_count; i++)
    RETURN_IF_FAILED(allocate(ort, context, i, &outputs[i]));

  kp_ort_pool pool = {ort, context, &self->census};
  const kp_executor executor = kp_ort_executor(&pool);
  kp_scratch scratch;
  call.executor = &executor;
  call.scratch = kp_take_scratch(&scratch, call.scratch_bytes);
  const bool ran = kp_op_run(self->op, &call, &error);
  kp_free_scratch(&scratch);
  return ran ? NULL : refuse(ort, error.text);
}

void kp_ort_destroy_kernel(void *state) {
  if (state) free(((kernel *)state)->op);
  free(state);
}
