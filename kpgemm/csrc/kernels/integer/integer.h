/* The integer tiles. Every int8 one gives the same bits, so the portable one is an exact oracle. */
#ifndef KPGEMM_KERNELS_INTEGER_H
#define KPGEMM_KERNELS_INTEGER_H

#include "kernels/staged.h"

KP_DECLARE_FAMILY(kp_staged_kernels, kp_int8);
KP_DECLARE_FAMILY(kp_staged_kernels, kp_int16);
extern const kp_staged_kernels kp_int8_avx512_vnni, kp_int8_avx_vnni, kp_int8_pairs_avx512,
    kp_int8_pairs_avx2, kp_int8_neon_i8mm, kp_int8_neon_dot, kp_int16_avx512_vnni,
    kp_int16_avx_vnni;

#endif
