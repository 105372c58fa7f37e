/* 32 registers. A tile of 6 x 4 vectors leaves four for weights and one for the broadcast. Fewer
 * filters take taller tiles. Image widths are often multiples of 7. */
#define KP_DIRECT_SUMS 24
#define KP_DIRECT_VECTORS 4
#define KP_WINOGRAD_TILES 14
#define KP_WINOGRAD_PANELS 4
#define KP_DEPTHWISE_PIXELS 7
#include "kernels/vec/avx512.h"

#include "kernels/conv/kernels.inc"
