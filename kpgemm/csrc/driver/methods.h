/* The ways to run a product, which the table of precisions lists. */
#ifndef KPGEMM_DRIVER_METHODS_H
#define KPGEMM_DRIVER_METHODS_H

#include "driver/product.h"

/* float.c */
extern const kp_method kp_by_plain_f32, kp_by_plain_f16, kp_by_plain_bf16, kp_by_twins,
    kp_by_pairs_f32, kp_by_pairs_f16, kp_by_pairs_bf16, kp_by_widening_f16, kp_by_widening_bf16,
    kp_by_winograd, kp_by_bf16_dot;

/* sweep.c */
extern const kp_method kp_by_sweep;

/* staged.c; each exists only on its own architecture */
extern const kp_method kp_by_int8_amx, kp_by_int8_avx512_vnni, kp_by_int8_avx512,
    kp_by_int8_avx_vnni, kp_by_int8_pairs_avx512, kp_by_int8_pairs_avx2, kp_by_int8_avx2,
    kp_by_int8_neon_i8mm, kp_by_int8_neon_dot, kp_by_int8_neon, kp_by_int8_portable;
extern const kp_method kp_by_int16_avx512_vnni, kp_by_int16_avx512, kp_by_int16_avx_vnni,
    kp_by_int16_avx2, kp_by_int16_neon, kp_by_int16_portable;
extern const kp_method kp_by_bf16_amx, kp_by_split_amx;

#endif
