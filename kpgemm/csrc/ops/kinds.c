/* The table of op kinds. Each is defined in the file of its name, and resample in resize.c. */
#include "ops/kind.h"

extern const kp_op_kind kp_matmul_kind, kp_chain_kind, kp_attention_kind, kp_gate_kind,
    kp_norm_kind, kp_rotary_kind, kp_conv_kind, kp_pool_kind, kp_resize_kind, kp_resample_kind,
    kp_formula_kind, kp_moments_kind, kp_recurrent_kind, kp_cached_attention_kind;

const kp_op_kind *const kp_op_kinds[] = {
    &kp_matmul_kind,
    &kp_chain_kind,
    &kp_attention_kind,
    &kp_gate_kind,
    &kp_norm_kind,
    &kp_rotary_kind,
    &kp_conv_kind,
    &kp_pool_kind,
    &kp_resize_kind,
    &kp_resample_kind,
    &kp_formula_kind,
    &kp_moments_kind,
    &kp_recurrent_kind,
    &kp_cached_attention_kind,
    NULL,
};
