#ifndef KPGEMM_CORE_MACHINE_H
#define KPGEMM_CORE_MACHINE_H
#include "kpgemm.h"
typedef struct {
  size_t l1, l2, l3;
  bool verbose;
} kp_machine;
const kp_machine *kp_this_machine(void);
#endif
