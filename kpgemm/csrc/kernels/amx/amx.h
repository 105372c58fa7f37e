/* The tiles for Intel's matrix registers. Call kp_may_use_amx first. */
#ifndef KPGEMM_KERNELS_AMX_H
#define KPGEMM_KERNELS_AMX_H

#include "kernels/staged.h"

extern const kp_staged_kernels kp_int8_amx, kp_bf16_amx, kp_split_amx;

#endif
