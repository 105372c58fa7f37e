/* The driver for a left operand with few rows, which stages nothing. */
#ifndef KPGEMM_CORE_SWEEP_H
#define KPGEMM_CORE_SWEEP_H

#include "core/region.h"

bool kp_sweep_pays(const kp_problem *problem, const kp_kernels *kernels);

/* Computes these columns of the product. Each sum runs in the same order, whatever the range. */
void kp_run_sweep(const kp_problem *problem, const kp_kernels *kernels, kp_range columns);

#endif
