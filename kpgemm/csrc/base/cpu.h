/* What the CPU itself tells. */
#ifndef KPGEMM_BASE_CPU_H
#define KPGEMM_BASE_CPU_H

#include "base/machine.h"

unsigned kp_cpu_features(void);

const kp_tuning *kp_cpu_tuning(void);

#endif
