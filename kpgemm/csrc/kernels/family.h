/* A family of kernels has one body, and a short file that builds it for each vector instruction
 * set. Kernels never allocate or schedule. */
#ifndef KPGEMM_KERNELS_FAMILY_H
#define KPGEMM_KERNELS_FAMILY_H

#include "base/machine.h"

/* Declares the family's descriptor for each instruction set. */
#define KP_DECLARE_FAMILY(type, family) \
  extern const type family##_avx512, family##_avx2, family##_neon, family##_portable

/* In a family's body: the name of the descriptor for KP_ISA, which the vector header defines. */
#define KP_DESCRIPTOR(family) KP_JOIN(family##_, KP_ISA)
#define KP_JOIN(a, b) KP_JOIN_EXPANDED(a, b)
#define KP_JOIN_EXPANDED(a, b) a##b

/* A pointer to the family's best descriptor for a machine. */
#if defined(__x86_64__)
#define KP_BEST(machine, family)                 \
  (kp_has(machine, KP_AVX512) ? &family##_avx512 \
   : kp_has(machine, KP_AVX2) ? &family##_avx2   \
                              : &family##_portable)
#elif defined(__aarch64__)
#define KP_BEST(machine, family) (kp_has(machine, KP_NEON) ? &family##_neon : &family##_portable)
#else
#define KP_BEST(machine, family) (&family##_portable)
#endif

#endif
