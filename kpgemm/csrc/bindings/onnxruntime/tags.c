#include "tags.h"

#include <stdio.h>
#include <string.h>

#include "core/error.h"

enum { TAG_SIZE = 512 };

void kp_ort_op_type(const kp_op *op, char name[KP_ORT_NAME_SIZE]) {
  static const char *const activations[] = {
      [KP_NO_ACTIVATION] = "",  [KP_RELU] = "Relu", [KP_GELU] = "Gelu", [KP_GELU_TANH] = "GeluTanh",
      [KP_SIGMOID] = "Sigmoid", [KP_TANH] = "Tanh", [KP_SILU] = "Silu",
  };
  static const char *const elements[] = {
      [KP_F32] = "",      [KP_F32_FAST] = "", [KP_F16_WEIGHTS] = "F16", [KP_BF16_WEIGHTS] = "Bf16",
      [KP_BF16] = "Bf16",
  };
  snprintf(name, KP_ORT_NAME_SIZE, "PackedMatMul%s%s%s%s%s%s",
           op->format.layout == KP_K4M4 ? "Left" : "", elements[op->format.precision],
           op->transposed ? "Transposed" : "", op->has_bias ? "Bias" : "",
           op->has_residual ? "Residual" : "", activations[op->activation]);
}

bool kp_ort_read_tags(kp_ort_tag_reader read, const void *node, const char *op_type, kp_op *op,
                      kp_error *error) {
  char rhs[TAG_SIZE] = {0}, lhs[TAG_SIZE] = {0}, spec[TAG_SIZE] = {0};
  if (!kp_op_parse(read(node, "rhs_format", rhs, TAG_SIZE - 1) ? rhs : NULL,
                   read(node, "lhs_format", lhs, TAG_SIZE - 1) ? lhs : NULL,
                   read(node, "spec", spec, TAG_SIZE - 1) ? spec : NULL, op, error)) {
    return false;
  }
  if (op->takes_sizes) return kp_fail(error, "the tag of an ONNX node must give its sizes");
  char described[KP_ORT_NAME_SIZE];
  kp_ort_op_type(op, described);
  return strcmp(described, op_type) == 0 ||
         kp_fail(error, "a %s node has the tags of a %s", op_type, described);
}
