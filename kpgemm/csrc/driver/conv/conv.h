/* The convolution's driver: runs a tiling's blocks as tasks. */
#ifndef KPGEMM_DRIVER_CONV_CONV_H
#define KPGEMM_DRIVER_CONV_CONV_H

#include "base/trace.h"
#include "driver/conv/tiling.h"

/* The layer is valid and its output is not empty. `executor` may be NULL. Sets the trace's layout
 * and arithmetic. */
kp_status kp_convolve(const kp_conv *conv, const kp_tiling *tiling, const kp_executor *executor,
                      kp_trace *trace);

#endif
