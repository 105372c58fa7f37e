/* The op types that a model may use, as annc_opt/formats/onnx/ops/ writes them.
 *
 * A model holds one stock body for each op type. Format version 1 names a type after its body,
 * which took 224 of them. Later ops take theirs from a pool of numbered types, and the model gives
 * a number to each distinct body. All types run the same kernel. */
#ifndef KPGEMM_ONNXRUNTIME_TYPES_H
#define KPGEMM_ONNXRUNTIME_TYPES_H

#include "ops/op.h"
#include "ort.h"

enum { KP_ORT_NAMED_TYPES = 224, KP_ORT_NUMBERED_TYPES = 64, KP_ORT_NAME_SIZE = 64 };
enum { KP_ORT_TYPES = KP_ORT_NAMED_TYPES + KP_ORT_NUMBERED_TYPES };

typedef struct {
  OrtCustomOp base;
  const kp_ort *ort;
  char name[KP_ORT_NAME_SIZE];
  size_t input_count; /* 0 for a numbered type, which takes any number, of any element types */
  ONNXTensorElementDataType weight_element;
} kp_ort_type;

/* Fills in all but `base` and `ort`, for an index below KP_ORT_TYPES. */
void kp_ort_describe_type(size_t index, kp_ort_type *type);

kp_dtype kp_ort_dtype(ONNXTensorElementDataType element);

/* Copies a string attribute into the zeroed `text`. False if it is absent or does not fit. */
typedef bool (*kp_ort_tag_reader)(const kp_ort *ort, const void *node, const char *name, char *text,
                                  size_t size);

/* Parses a node's tags, and checks that they go with its type. */
bool kp_ort_read_tags(kp_ort_tag_reader read, const void *node, const OrtCustomOp *type, kp_op *op,
                      kp_error *error);

#endif
