#include "types.h"

#include <stdio.h>
#include <string.h>

#include "base/error.h"

enum { TAG_SIZE = 512 };

/* The parts of version 1's names. They are released, and never change. */
static const struct {
  const char *name;
  ONNXTensorElementDataType element;
} OPERANDS[] = {{"", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
                {"Left", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT},
                {"F16", ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16},
                {"Bf16", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16}};
static const char *const ENDINGS[] = {"", "Relu", "Gelu", "GeluTanh", "Sigmoid", "Tanh", "Silu"};
enum { FLAG_SETS = 8, ENDING_COUNT = sizeof ENDINGS / sizeof *ENDINGS };

void kp_ort_describe_type(size_t index, kp_ort_type *type) {
  if (index >= KP_ORT_NAMED_TYPES) {
    (void)snprintf(type->name, KP_ORT_NAME_SIZE, "Call%zu", index - KP_ORT_NAMED_TYPES);
    return;
  }
  const size_t flags = index / ENDING_COUNT % FLAG_SETS, operand = index / ENDING_COUNT / FLAG_SETS;
  const bool has_bias = flags & 2U, has_residual = flags & 4U;
  (void)snprintf(type->name, KP_ORT_NAME_SIZE, "PackedMatMul%s%s%s%s%s", OPERANDS[operand].name,
                 flags & 1U ? "Transposed" : "", has_bias ? "Bias" : "",
                 has_residual ? "Residual" : "", ENDINGS[index % ENDING_COUNT]);
  type->input_count = (size_t)2 + has_bias + has_residual;
  type->weight_element = OPERANDS[operand].element;
}

kp_dtype kp_ort_dtype(ONNXTensorElementDataType element) {
  switch (element) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      return KP_FLOAT32;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16:
      return KP_FLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16: /* opsets before 13 have no bfloat16 */
      return KP_BFLOAT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8:
      return KP_SINT8;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16:
      return KP_SINT16;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL:
      return KP_BOOL;
    default:
      return KP_OTHER_TYPE;
  }
}

/* Whether a named type has the body that a version 1 tag describes. Its name ends in the tag's
 * flags and activation, run together and capitalized. */
static bool name_fits(const kp_ort_type *type, const char *spec, bool is_left, const kp_op *op) {
  size_t operand = is_left ? 1 : 0;
  while (kp_ort_dtype(OPERANDS[operand].element) != op->input_types[1]) operand++;
  char name[KP_ORT_NAME_SIZE];
  size_t length = (size_t)snprintf(name, sizeof name, "PackedMatMul%s", OPERANDS[operand].name);
  for (const char *field = strchr(spec, ','); field; field = strchr(field + 1, ',')) {
    if (strncmp(field, ",activation=", strlen(",activation=")) == 0) field = strchr(field, '=');
    const size_t size = strcspn(field + 1, ",");
    if (memchr(field + 1, '=', size)) continue;
    for (size_t i = 1; i <= size && length + 1 < sizeof name; i++) {
      const bool starts_word = i == 1 || field[i - 1] == '-';
      if (field[i] != '-') name[length++] = (char)(field[i] - (starts_word ? 'a' - 'A' : 0));
    }
  }
  name[length] = '\0';
  return strcmp(name, type->name) == 0;
}

bool kp_ort_read_tags(kp_ort_tag_reader read, const void *node, const OrtCustomOp *type, kp_op *op,
                      kp_error *error) {
  const kp_ort_type *own = (const kp_ort_type *)type;
  char rhs[TAG_SIZE] = {0}, lhs[TAG_SIZE] = {0}, spec[TAG_SIZE] = {0};
  const kp_tags tags = {read(own->ort, node, "rhs_format", rhs, TAG_SIZE - 1) ? rhs : NULL,
                        read(own->ort, node, "lhs_format", lhs, TAG_SIZE - 1) ? lhs : NULL,
                        read(own->ort, node, "spec", spec, TAG_SIZE - 1) ? spec : NULL};
  if (!kp_op_parse(&tags, op, error)) return false;
  const bool fits = own->input_count ? op->version == 1 && name_fits(own, spec, tags.lhs_format, op)
                                     : op->version >= 3;
  return fits || kp_fail(error, "a %s node cannot have the tag '%.120s'", own->name, spec);
}
