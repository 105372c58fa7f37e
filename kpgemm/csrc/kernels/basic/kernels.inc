#include "kernels/basic/basic.h"
#include "kernels/basic/probes.inc"
#include "kernels/basic/sum.inc"
#include "kernels/basic/transpose.inc"

#include "kernels/basic/activate.inc"
#include "kernels/basic/arithmetic.inc"

const kp_basic_kernels KP_DESCRIPTOR(kp_basic) = {KP_LANES, activate, transpose, sum_terms,
                                                  spin,     read_all, calculate, stretch};
