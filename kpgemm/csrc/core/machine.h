/* What the CPU and the environment say, found once for each process. */
#ifndef KPGEMM_CORE_MACHINE_H
#define KPGEMM_CORE_MACHINE_H

#include "kernels/kernels.h"

typedef struct {
  const kp_kernels *kernels; /* NULL if KPGEMM_ISA cannot be met */
  size_t l1, l2, l3;         /* bytes of data cache */
  bool winograd_pays, bf16_dot_pays;
  bool verbose;
  bool deep_l1_queue; /* L1 tracks enough misses for prefetches from far ahead, as from Zen 5 on */
  bool prefetch_is_dear; /* it costs Intel's cores a tenth of their speed on weights in L2 */
} kp_machine;

const kp_machine *kp_this_machine(void);

#endif
