/* 32 registers. The direct tile is 6 pixels x 4 vectors, or 8 x 3. Winograd's is 14 x 2, since a
 * narrow strip's transformed filters fit L1. Image widths are often multiples of 7. */
#define KP_DIRECT_SUMS 24
#define KP_DIRECT_VECTORS 4
#define KP_WINOGRAD_TILES 14
#define KP_WINOGRAD_VECTORS 2
#define KP_DEPTHWISE_PIXELS 7
#include "kernels/vec/avx512.h"

#include "kernels/conv/kernels.inc"
