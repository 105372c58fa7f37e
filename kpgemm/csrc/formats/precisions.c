/* The table of precisions. Everything else, Python included, reads it. */
#include "driver/methods.h"
#include "formats/panels.h"

#define METHODS(...) ((const kp_method *const[]){__VA_ARGS__, NULL})

const kp_precision_row kp_precisions[] = {
    [KP_F32] = {"f32", 1, true, &kp_float32_panels,
                METHODS(&kp_by_sweep, &kp_by_pairs, &kp_by_twins, &kp_by_plain_f32)},
    [KP_F32_FAST] = {"f32-fast", 1, false, &kp_winograd_panels,
                     METHODS(&kp_by_winograd, &kp_by_plain_f32)},
    [KP_F16_WEIGHTS] = {"f16-weights", 1, false, &kp_float16_panels, METHODS(&kp_by_plain_f16)},
    [KP_BF16_WEIGHTS] = {"bf16-weights", 1, false, &kp_bfloat16_panels, METHODS(&kp_by_plain_bf16)},
    [KP_BF16] = {"bf16", 1, false, &kp_bfloat16_panels,
                 METHODS(&kp_by_bf16_dot, &kp_by_plain_bf16)},
};

const size_t kp_precision_count = sizeof kp_precisions / sizeof *kp_precisions;
