/* Vector loops that several ops share. */
#ifndef KPGEMM_KERNELS_BASIC_H
#define KPGEMM_KERNELS_BASIC_H

#include "base/sizes.h"
#include "kernels/family.h"
#include "kernels/output.h"

typedef struct {
  size_t lanes;
  kp_activator *activate;
  /* to (columns, rows) = the transpose of from (rows, columns), plus `addend` unless NULL. */
  void (*transpose)(const float *from, size_t from_stride, size_t rows, size_t columns, float *to,
                    size_t to_stride, const float *addend);
  /* The roofline's probes: a run of multiply-adds that returns its FLOPs, and a read. */
  double (*spin)(size_t rounds);
  void (*read)(const float *values, size_t count);
} kp_basic_kernels;

KP_DECLARE_FAMILY(kp_basic_kernels, kp_basic);

static inline const kp_basic_kernels *kp_basic(void) {
  const kp_machine *machine = kp_this_machine();
  return KP_BEST(machine, kp_basic);
}

#endif
