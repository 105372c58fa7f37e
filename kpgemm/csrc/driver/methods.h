/* The ways to run a product, which the table of precisions lists. */
#ifndef KPGEMM_DRIVER_METHODS_H
#define KPGEMM_DRIVER_METHODS_H

#include "driver/product.h"

/* float.c */
extern const kp_method kp_by_plain_f32, kp_by_plain_f16, kp_by_plain_bf16, kp_by_twins, kp_by_pairs,
    kp_by_winograd, kp_by_bf16_dot;

/* sweep.c */
extern const kp_method kp_by_sweep;

#endif
