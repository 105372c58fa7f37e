/* The op types of format version 1. They are released, and never change. */
#include <stdio.h>

#include "ops/matmul.h"
#include "types.h"

/* A type's index counts through the operands, then the sets of flags, then the activations. */
enum { RIGHT, LEFT, F16, BF16, OPERANDS };
enum { TRANSPOSED = 1, BIAS = 2, RESIDUAL = 4, FLAG_SETS = 8 };
static const char *const OPERAND_NAMES[OPERANDS] = {"", "Left", "F16", "Bf16"};
static const kp_dtype WEIGHT_TYPES[OPERANDS] = {KP_FLOAT32, KP_FLOAT32, KP_FLOAT16, KP_BFLOAT16};
static const char *const ENDINGS[] = {"", "Relu", "Gelu", "GeluTanh", "Sigmoid", "Tanh", "Silu"};
enum { ENDING_COUNT = sizeof ENDINGS / sizeof *ENDINGS };

void kp_ort_describe_named_type(size_t index, kp_ort_type *type) {
  const size_t flags = index / ENDING_COUNT % FLAG_SETS, operand = index / ENDING_COUNT / FLAG_SETS;
  (void)snprintf(type->name, KP_ORT_NAME_SIZE, "PackedMatMul%s%s%s%s%s", OPERAND_NAMES[operand],
                 flags & TRANSPOSED ? "Transposed" : "", flags & BIAS ? "Bias" : "",
                 flags & RESIDUAL ? "Residual" : "", ENDINGS[index % ENDING_COUNT]);
  type->input_count = (size_t)2 + !!(flags & BIAS) + !!(flags & RESIDUAL);
  type->weight_type = WEIGHT_TYPES[operand];
  type->named_index = index;
}

bool kp_ort_name_fits(const kp_ort_type *type, const kp_op *op) {
  if (op->version != 1 || op->input_types[1] != type->weight_type) return false;
  const kp_matmul_op *product = op->state;
  const size_t flags = (product->transposed * TRANSPOSED) + (product->has_bias * BIAS) +
                       (product->has_residual * RESIDUAL);
  const size_t index = type->named_index;
  return index % ENDING_COUNT == product->activation.kind &&
         index / ENDING_COUNT % FLAG_SETS == flags &&
         (index / ENDING_COUNT / FLAG_SETS == LEFT) == (op->layout == KP_K4M4);
}
