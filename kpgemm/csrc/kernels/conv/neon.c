/* 32 registers. 5 x 4 = 20 sums leave four registers for weights and one for each pixel. */
#define KP_DIRECT_SUMS 20
#define KP_DIRECT_VECTORS 4
#define KP_WINOGRAD_TILES 5
#define KP_WINOGRAD_PANELS 1
#define KP_DEPTHWISE_PIXELS 7
#include "kernels/vec/neon.h"

#include "kernels/conv/kernels.inc"
