/* A node's op type and attributes, as annc_opt/formats/onnx/ops/form.py writes them. */
#ifndef KPGEMM_ONNXRUNTIME_TAGS_H
#define KPGEMM_ONNXRUNTIME_TAGS_H

#include "core/op.h"

enum { KP_ORT_MAX_INPUTS = 4, KP_ORT_NAME_SIZE = 64 };

/* Copies a string attribute into the zeroed `text`. False if it is absent or does not fit. */
typedef bool (*kp_ort_tag_reader)(const void *node, const char *name, char *text, size_t size);

void kp_ort_op_type(const kp_op *op, char name[KP_ORT_NAME_SIZE]);

/* Parses the tags, and checks that they describe an op of this type. */
bool kp_ort_read_tags(kp_ort_tag_reader read, const void *node, const char *op_type, kp_op *op,
                      kp_error *error);

static inline size_t kp_ort_input_count(const kp_op *op) {
  return (size_t)2 + op->has_bias + op->has_residual;
}

#endif
