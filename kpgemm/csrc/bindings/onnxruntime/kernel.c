#include "kernel.h"

#include <stdlib.h>

#include "pool.h"
#include "types.h"

typedef struct {
  kp_dtype dtype;
  kp_shape shape;
} tensor_type;

typedef struct {
  const kp_ort *ort;
  kp_op op;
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
  type->dtype = kp_ort_dtype(element);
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
  tensor->dtype = kp_ort_dtype(element);
  tensor->data = data;
  return NULL;
}

static bool read_tag(const kp_ort *ort, const void *info, const char *name, char *text,
                     size_t size) {
  return succeeded(ort, ort->KernelInfoGetAttribute_string(info, name, text, &size));
}

OrtStatus *kp_ort_create_kernel(const OrtCustomOp *type, const OrtApi *api,
                                const OrtKernelInfo *info, void **created) {
  (void)api;
  const kp_ort *ort = ((const kp_ort_type *)type)->ort;
  kp_op op;
  kp_error error;
  if (!kp_ort_read_tags(read_tag, info, type, &op, &error)) {
    return refuse(ort, error.text);
  }
  size_t name_size = 0;
  RETURN_IF_FAILED(ort->KernelInfo_GetNodeName(info, NULL, &name_size));
  kernel *self = calloc(1, sizeof *self + name_size + 1);
  if (!self) return ort->CreateStatus(ORT_FAIL, kp_status_message(KP_NO_MEMORY));
  self->ort = ort;
  self->op = op;
  (void)succeeded(ort, ort->KernelInfo_GetNodeName(info, self->name, &name_size));
  for (size_t i = 0; i < op.input_count; i++) {
    int is_constant = 0;
    const OrtValue *value;
    self->is_constant[i] =
        succeeded(ort, ort->KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value)) &&
        is_constant && succeeded(ort, read_type(ort, value, &self->constant_types[i]));
  }
  *created = self;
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

OrtStatus *kp_ort_compute(void *state, OrtKernelContext *context) {
  kernel *self = state;
  const kp_ort *ort = self->ort;
  size_t count = 0;
  RETURN_IF_FAILED(ort->KernelContext_GetInputCount(context, &count));
  if (count > KP_MAX_INPUTS) return refuse(ort, "the op has too many inputs");
  tensor_type types[KP_MAX_INPUTS];
  kp_tensor inputs[KP_MAX_INPUTS];
  for (size_t i = 0; i < count; i++) {
    RETURN_IF_FAILED(read_input(self, context, i, &types[i], &inputs[i]));
  }

  kp_shape shape;
  kp_error error;
  if (!kp_op_output_shape(&self->op, inputs, count, &shape, &error)) return refuse(ort, error.text);
  OrtValue *output;
  void *data;
  RETURN_IF_FAILED(ort->KernelContext_GetOutput(context, 0, shape.dims, shape.rank, &output));
  if (!output) return refuse(ort, "the output is missing");
  RETURN_IF_FAILED(ort->GetTensorMutableData(output, &data));

  kp_ort_pool pool = {ort, context, &self->census};
  kp_executor executor = kp_ort_executor(&pool);
  const kp_call call = {inputs, count, data, &executor, &shape, "onnxruntime", self->name};
  return kp_op_run(&self->op, &call, &error) ? NULL : refuse(ort, error.text);
}

void kp_ort_destroy_kernel(void *state) { free(state); }
