/* The table of precisions. Everything else, Python included, reads it. */
#include "driver/methods.h"
#include "formats/integer.h"
#include "formats/panels.h"
#include "kernels/conv/conv.h"

enum { EVERY_FORM = (1 << KP_CONV_FORMS) - 1, AS_PRODUCT = 1 << KP_PRODUCT };

#define METHODS(...) ((const kp_method *const[]){__VA_ARGS__, NULL})

/* Methods that exist on one architecture alone. No comma follows these. */
#if defined(__x86_64__)
#define ON_X86(...) __VA_ARGS__,
#else
#define ON_X86(...)
#endif
#if defined(__aarch64__)
#define ON_ARM(...) __VA_ARGS__,
#else
#define ON_ARM(...)
#endif

// clang-format off
const kp_precision_row kp_precisions[] = {
    [KP_F32] = {"f32", 1, true, &kp_float32_panels, EVERY_FORM,
                METHODS(&kp_by_sweep, &kp_by_pairs_f32, &kp_by_twins, &kp_by_plain_f32)},
    [KP_F32_FAST] = {"f32-fast", 1, false, &kp_winograd_panels, AS_PRODUCT,
                     METHODS(ON_X86(&kp_by_split_amx) &kp_by_winograd, &kp_by_pairs_f32,
                             &kp_by_plain_f32)},
    [KP_F16_WEIGHTS] = {"f16-weights", 1, false, &kp_float16_panels, EVERY_FORM,
                        METHODS(&kp_by_pairs_f16, &kp_by_widening_f16, &kp_by_plain_f16)},
    [KP_BF16_WEIGHTS] = {"bf16-weights", 1, false, &kp_bfloat16_panels, EVERY_FORM,
                         METHODS(&kp_by_pairs_bf16, &kp_by_widening_bf16, &kp_by_plain_bf16)},
    [KP_BF16] = {"bf16", 1, false, &kp_bfloat16_panels, EVERY_FORM,
                 METHODS(ON_X86(&kp_by_bf16_amx) &kp_by_bf16_dot, &kp_by_pairs_bf16,
                         &kp_by_widening_bf16, &kp_by_plain_bf16)},
    [KP_INT8] = {"int8", 3, false, &kp_int8_panels, AS_PRODUCT,
                 METHODS(ON_X86(&kp_by_int8_amx, &kp_by_int8_avx512_vnni, &kp_by_int8_pairs_avx512,
                                &kp_by_int8_avx512, &kp_by_int8_avx_vnni, &kp_by_int8_pairs_avx2,
                                &kp_by_int8_avx2)
                         ON_ARM(&kp_by_int8_neon_i8mm, &kp_by_int8_neon_dot, &kp_by_int8_neon)
                         &kp_by_int8_portable)},
    [KP_INT16] = {"int16", 3, false, &kp_int16_panels, AS_PRODUCT,
                  METHODS(ON_X86(&kp_by_int16_avx512_vnni, &kp_by_int16_avx512,
                                 &kp_by_int16_avx_vnni, &kp_by_int16_avx2)
                          ON_ARM(&kp_by_int16_neon)
                          &kp_by_int16_portable)},
};
// clang-format on

const size_t kp_precision_count = sizeof kp_precisions / sizeof *kp_precisions;
