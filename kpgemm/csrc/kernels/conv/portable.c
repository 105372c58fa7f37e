/* Sized for SSE2's 16 registers. 2 x 4 = 8 sums leave four for weights, one for the broadcast and
 * some for products, as there is no FMA. */
#define KP_DIRECT_SUMS 8
#define KP_DIRECT_VECTORS 4
#define KP_WINOGRAD_TILES 2
#define KP_WINOGRAD_PANELS 1
#define KP_DEPTHWISE_PIXELS 4
#include "kernels/vec/portable.h"

#include "kernels/conv/kernels.inc"
