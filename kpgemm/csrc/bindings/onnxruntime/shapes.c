#include "shapes.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "types.h"

enum { SYMBOL_SIZE = 32 };

/* The names of unknown sizes. Name i stands in a shape as KP_UNKNOWN - 1 - i. */
typedef struct {
  size_t count;
  const char *names[KP_MAX_INPUTS * KP_MAX_RANK];
} symbol_table;

static int64_t unknown_size(symbol_table *symbols, const char *name) {
  if (!name || !*name) return KP_UNKNOWN;
  size_t i = 0;
  while (i < symbols->count && strcmp(symbols->names[i], name) != 0) i++;
  if (i == symbols->count) symbols->names[symbols->count++] = name;
  return KP_UNKNOWN - 1 - (int64_t)i;
}

/* ONNX Runtime too gives rank 0 for an unknown rank. */
static void read_input(const kp_ort *ort, const OrtShapeInferContext *context, size_t index,
                       symbol_table *symbols, kp_shape *shape) {
  OrtTensorTypeAndShapeInfo *info;
  const char *names[KP_MAX_RANK] = {0};
  if (!succeeded(ort, ort->ShapeInferContext_GetInputTypeShape(context, index, &info)) ||
      !succeeded(ort, ort->GetDimensionsCount(info, &shape->rank)) || shape->rank > KP_MAX_RANK ||
      !succeeded(ort, ort->GetDimensions(info, shape->dims, shape->rank)) ||
      !succeeded(ort, ort->GetSymbolicDimensions(info, names, shape->rank))) {
    shape->rank = 0;
  }
  for (size_t i = 0; i < shape->rank; i++) {
    if (shape->dims[i] < 0) shape->dims[i] = unknown_size(symbols, names[i]);
  }
}

static OrtStatus *describe(const kp_ort *ort, kp_shape shape, const symbol_table *symbols,
                           OrtTensorTypeAndShapeInfo *info) {
  /* An unknown size needs a name, and sizes that share one are taken to be equal. */
  static atomic_size_t names_made;
  char fresh[KP_MAX_RANK][SYMBOL_SIZE];
  const char *names[KP_MAX_RANK];
  for (size_t i = 0; i < shape.rank; i++) {
    names[i] = "";
    if (shape.dims[i] >= 0) continue;
    const size_t symbol = (size_t)(KP_UNKNOWN - 1 - shape.dims[i]);
    if (symbol >= symbols->count) (void)snprintf(fresh[i], SYMBOL_SIZE, "kpgemm_%zu", ++names_made);
    names[i] = symbol < symbols->count ? symbols->names[symbol] : fresh[i];
    shape.dims[i] = KP_UNKNOWN;
  }
  RETURN_IF_FAILED(ort->SetTensorElementType(info, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
  RETURN_IF_FAILED(ort->SetDimensions(info, shape.dims, shape.rank));
  return ort->SetSymbolicDimensions(info, names, shape.rank);
}

static bool read_tag(const kp_ort *ort, const void *context, const char *name, char *text,
                     size_t size) {
  const OrtOpAttr *attribute;
  size_t length;
  return succeeded(ort, ort->ShapeInferContext_GetAttribute(context, name, &attribute)) &&
         succeeded(ort, ort->ReadOpAttr(attribute, ORT_OP_ATTR_STRING, text, size, &length));
}

static OrtStatus *claim_shape(const kp_ort *ort, const kp_op *op, OrtShapeInferContext *context) {
  symbol_table symbols;
  symbols.count = 0;
  kp_shape shapes[KP_MAX_INPUTS];
  kp_tensor inputs[KP_MAX_INPUTS];
  for (size_t i = 0; i < op->input_count; i++) {
    read_input(ort, context, i, &symbols, &shapes[i]);
    inputs[i] = (kp_tensor){op->input_types[i], shapes[i].rank, shapes[i].dims, NULL};
  }
  kp_result outputs[op->output_count];
  if (!kp_op_infer_shapes(op, inputs, outputs)) return NULL;
  /* Only the first output is sure to exist. The host does not tell how many a node has, and older
   * releases abort at a claim about one that a damaged node lacks. */
  OrtTensorTypeAndShapeInfo *info;
  RETURN_IF_FAILED(ort->CreateTensorTypeAndShapeInfo(&info));
  OrtStatus *status = describe(ort, outputs[0].shape, &symbols, info);
  if (!status) status = ort->ShapeInferContext_SetOutputTypeShape(context, 0, info);
  ort->ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

OrtStatus *kp_ort_infer_shape(const OrtCustomOp *type, OrtShapeInferContext *context) {
  const kp_ort_type *own = (const kp_ort_type *)type;
  kp_error error;
  kp_op *op = kp_ort_read_tags(read_tag, context, own, &error);
  OrtStatus *status = op ? claim_shape(own->ort, op, context) : NULL;
  free(op);
  return status;
}
