#include "shapes.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "tags.h"

enum { UNKNOWN = -1, SYMBOL_SIZE = 32 };

typedef struct {
  int64_t size;
  const char *symbol; /* of an unknown size; empty if it has no name */
} axis;

/* The last axis comes first, since shapes broadcast from the end. */
typedef struct {
  size_t rank;
  axis from_end[KP_MAX_RANK];
} partial_shape;

static axis known(int64_t size) { return (axis){size, ""}; }

static axis broadcast_axes(axis a, axis b) {
  if (a.size == 1) return b;
  if (b.size == 1 || a.size >= 0) return a;
  return b.size >= 0 || strcmp(a.symbol, b.symbol) == 0 ? b : known(UNKNOWN);
}

static void broadcast_into(partial_shape *shape, size_t position, axis other) {
  if (position == shape->rank) shape->from_end[shape->rank++] = known(1);
  shape->from_end[position] = broadcast_axes(shape->from_end[position], other);
}

/* An unknown rank reads as rank 0, so a scalar counts as unknown too. */
static bool read_input(const OrtShapeInferContext *context, size_t index, partial_shape *shape) {
  OrtTensorTypeAndShapeInfo *info;
  int64_t sizes[KP_MAX_RANK];
  const char *symbols[KP_MAX_RANK] = {0};
  size_t rank;
  if (!succeeded(ort.ShapeInferContext_GetInputTypeShape(context, index, &info)) ||
      !succeeded(ort.GetDimensionsCount(info, &rank)) || rank == 0 || rank > KP_MAX_RANK ||
      !succeeded(ort.GetDimensions(info, sizes, rank)) ||
      !succeeded(ort.GetSymbolicDimensions(info, symbols, rank))) {
    return false;
  }
  shape->rank = rank;
  for (size_t i = 0; i < rank; i++) {
    shape->from_end[rank - 1 - i] = (axis){sizes[i], symbols[i] ? symbols[i] : ""};
  }
  return true;
}

/* Turns the shape of x into that of the product. */
static bool multiply(const kp_op *op, partial_shape *shape) {
  size_t matrix_axes = shape->rank == 1 ? 1 : 2;
  if (op->stack.rank + matrix_axes > KP_MAX_RANK) return false;
  if (op->transposed && matrix_axes == 2) {
    axis last = shape->from_end[0];
    shape->from_end[0] = shape->from_end[1];
    shape->from_end[1] = last;
  }
  shape->from_end[op->format.layout == KP_K4M4 ? matrix_axes - 1 : 0] =
      known((int64_t)op->format.n);
  for (size_t i = 0; i < op->stack.rank; i++) {
    broadcast_into(shape, matrix_axes + i, known(op->stack.dims[op->stack.rank - 1 - i]));
  }
  return true;
}

static OrtStatus *describe(const partial_shape *shape, OrtTensorTypeAndShapeInfo *info) {
  /* An unknown size needs a symbol, and sizes that share one are taken to be equal. */
  static atomic_size_t symbols_made;
  char fresh[KP_MAX_RANK][SYMBOL_SIZE];
  int64_t sizes[KP_MAX_RANK];
  const char *symbols[KP_MAX_RANK];
  for (size_t i = 0; i < shape->rank; i++) {
    axis current = shape->from_end[shape->rank - 1 - i];
    sizes[i] = current.size < 0 ? UNKNOWN : current.size;
    symbols[i] = current.symbol;
    if (current.size < 0 && !*current.symbol) {
      snprintf(fresh[i], SYMBOL_SIZE, "kpgemm_%zu", ++symbols_made);
      symbols[i] = fresh[i];
    }
  }
  RETURN_IF_FAILED(ort.SetTensorElementType(info, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
  RETURN_IF_FAILED(ort.SetDimensions(info, sizes, shape->rank));
  return ort.SetSymbolicDimensions(info, symbols, shape->rank);
}

static bool read_tag(const void *context, const char *name, char *text, size_t size) {
  const OrtOpAttr *attribute;
  size_t length;
  return succeeded(ort.ShapeInferContext_GetAttribute(context, name, &attribute)) &&
         succeeded(ort.ReadOpAttr(attribute, ORT_OP_ATTR_STRING, text, size, &length));
}

OrtStatus *kp_ort_infer_shape(const OrtCustomOp *type, OrtShapeInferContext *context) {
  kp_op op;
  kp_error error;
  partial_shape shape, residual;
  if (!kp_ort_read_tags(read_tag, context, type->GetName(type), &op, &error) ||
      !read_input(context, 0, &shape) || !multiply(&op, &shape)) {
    return NULL;
  }
  if (op.has_residual) {
    if (!read_input(context, kp_ort_input_count(&op) - 1, &residual)) return NULL;
    for (size_t i = 0; i < residual.rank; i++) broadcast_into(&shape, i, residual.from_end[i]);
  }

  OrtTensorTypeAndShapeInfo *info;
  RETURN_IF_FAILED(ort.CreateTensorTypeAndShapeInfo(&info));
  OrtStatus *status = describe(&shape, info);
  if (!status) status = ort.ShapeInferContext_SetOutputTypeShape(context, 0, info);
  ort.ReleaseTensorTypeAndShapeInfo(info);
  return status;
}
