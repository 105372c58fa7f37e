/* The op types that a model may use.
 *
 * A model holds one stock body for each op type, so annc_opt/formats/onnx/ops/form.py gives each
 * distinct body a number: Call0, Call1 and so on. All types run the same kernel. */
#ifndef KPGEMM_ONNXRUNTIME_TYPES_H
#define KPGEMM_ONNXRUNTIME_TYPES_H

#include "ops/op.h"
#include "ort.h"

enum { KP_ORT_NUMBERED_TYPES = 512, KP_ORT_NAMED_TYPES = 224, KP_ORT_NAME_SIZE = 64 };

typedef struct {
  OrtCustomOp base;
  const kp_ort *ort;
  char name[KP_ORT_NAME_SIZE];
  /* These are 0 for a numbered type, which takes any inputs and gives any count of outputs. */
  size_t input_count;
  kp_dtype weight_type;
  size_t named_index;
} kp_ort_type;

/* Format version 1 named a product's type after its body. These two are all that knows of it. */
void kp_ort_describe_named_type(size_t index, kp_ort_type *type);
bool kp_ort_name_fits(const kp_ort_type *type, const kp_op *op);

/* Copies a string attribute into the zeroed `text`. False if it is absent or does not fit. */
typedef bool (*kp_ort_tag_reader)(const kp_ort *ort, const void *node, const char *name, char *text,
                                  size_t size);

/* As kp_op_parse, on a node's tags. It also checks that they go with the node's type. */
kp_op *kp_ort_read_tags(kp_ort_tag_reader read, const void *node, const kp_ort_type *type,
                        kp_error *error);

#endif
