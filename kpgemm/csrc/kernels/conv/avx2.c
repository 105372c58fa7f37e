/* 16 registers. 6 x 2 = 12 sums leave two registers for weights and one for the broadcast. */
#define KP_DIRECT_SUMS 12
#define KP_DIRECT_VECTORS 2
#define KP_WINOGRAD_TILES 6
#define KP_WINOGRAD_PANELS 1
#define KP_DEPTHWISE_PIXELS 7
#include "kernels/vec/avx2.h"

#include "kernels/conv/kernels.inc"
