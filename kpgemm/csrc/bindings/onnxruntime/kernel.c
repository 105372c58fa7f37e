#include "kernel.h"

#include <stdlib.h>

#include "pool.h"
#include "tags.h"

typedef struct {
  kp_dtype dtype;
  kp_shape shape;
} tensor_type;

typedef struct {
  kp_op op;
  kp_ort_census census;
  /* Asking for a shape allocates, so that of a constant input is read once. */
  bool is_constant[KP_ORT_MAX_INPUTS];
  tensor_type constant_types[KP_ORT_MAX_INPUTS];
} kernel;

static OrtStatus *refuse(const char *message) {
  return ort.CreateStatus(ORT_INVALID_ARGUMENT, message);
}

static kp_dtype dtype_of(ONNXTensorElementDataType element) {
  switch (element) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return KP_FLOAT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return KP_FLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16:
      return KP_BFLOAT16;
    default:
      return KP_OTHER_TYPE;
  }
}

static OrtStatus *read_type_info(const OrtTensorTypeAndShapeInfo *info, tensor_type *type) {
  ONNXTensorElementDataType element;
  RETURN_IF_FAILED(ort.GetTensorElementType(info, &element));
  type->dtype = dtype_of(element);
  RETURN_IF_FAILED(ort.GetDimensionsCount(info, &type->shape.rank));
  if (type->shape.rank > KP_MAX_RANK) return refuse("an input has more axes than KPGEMM takes");
  return ort.GetDimensions(info, type->shape.dims, type->shape.rank);
}

static OrtStatus *read_type(const OrtValue *value, tensor_type *type) {
  OrtTensorTypeAndShapeInfo *info;
  RETURN_IF_FAILED(ort.GetTensorTypeAndShape(value, &info));
  OrtStatus *status = read_type_info(info, type);
  ort.ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

/* As read_type, without allocating. */
static OrtStatus *borrow_type(const OrtValue *value, const void *data, kp_tensor *tensor) {
  ONNXTensorElementDataType element;
  RETURN_IF_FAILED(
      ort.GetTensorElementTypeAndShapeDataReference(value, &element, &tensor->dims, &tensor->rank));
  tensor->dtype = dtype_of(element);
  tensor->data = data;
  return NULL;
}

static bool read_tag(const void *info, const char *name, char *text, size_t size) {
  return succeeded(ort.KernelInfoGetAttribute_string(info, name, text, &size));
}

OrtStatus *kp_ort_create_kernel(const OrtCustomOp *type, const OrtApi *api,
                                const OrtKernelInfo *info, void **created) {
  (void)api;
  kp_op op;
  kp_error error;
  if (!kp_ort_read_tags(read_tag, info, type->GetName(type), &op, &error)) {
    return refuse(error.text);
  }
  kernel *self = calloc(1, sizeof *self);
  if (!self) return ort.CreateStatus(ORT_FAIL, kp_status_message(KP_NO_MEMORY));
  self->op = op;
  for (size_t i = 0; i < kp_ort_input_count(&op); i++) {
    int is_constant = 0;
    const OrtValue *value;
    self->is_constant[i] =
        succeeded(ort.KernelInfoGetConstantInput_tensor(info, i, &is_constant, &value)) &&
        is_constant && succeeded(read_type(value, &self->constant_types[i]));
  }
  *created = self;
  return NULL;
}

/* `tensor` may point into `scratch`. */
static OrtStatus *read_input(const kernel *self, const OrtKernelContext *context, size_t index,
                             tensor_type *scratch, kp_tensor *tensor) {
  const OrtValue *value;
  RETURN_IF_FAILED(ort.KernelContext_GetInput(context, index, &value));
  if (!value) return refuse("an input is missing");
  void *data;
  RETURN_IF_FAILED(ort.GetTensorMutableData((OrtValue *)value, &data));
  const tensor_type *type = &self->constant_types[index];
  if (!self->is_constant[index]) {
    if (ort.GetTensorElementTypeAndShapeDataReference) return borrow_type(value, data, tensor);
    RETURN_IF_FAILED(read_type(value, scratch));
    type = scratch;
  }
  *tensor = (kp_tensor){type->dtype, type->shape.rank, type->shape.dims, data};
  return NULL;
}

OrtStatus *kp_ort_compute(void *state, OrtKernelContext *context) {
  kernel *self = state;
  size_t count = kp_ort_input_count(&self->op);
  tensor_type types[KP_ORT_MAX_INPUTS];
  kp_tensor inputs[KP_ORT_MAX_INPUTS];
  for (size_t i = 0; i < count; i++) {
    RETURN_IF_FAILED(read_input(self, context, i, &types[i], &inputs[i]));
  }

  kp_shape shape;
  kp_error error;
  if (!kp_op_output_shape(&self->op, inputs, count, &shape, &error)) return refuse(error.text);
  OrtValue *output;
  void *data;
  RETURN_IF_FAILED(ort.KernelContext_GetOutput(context, 0, shape.dims, shape.rank, &output));
  if (!output) return refuse("the output is missing");
  RETURN_IF_FAILED(ort.GetTensorMutableData(output, &data));

  kp_ort_pool pool = {context, &self->census};
  kp_executor executor = kp_ort_executor(&pool);
  if (kp_op_run(&self->op, inputs, count, data, &executor, "onnxruntime", &error)) return NULL;
  return refuse(error.text);
}

void kp_ort_destroy_kernel(void *state) { free(state); }
