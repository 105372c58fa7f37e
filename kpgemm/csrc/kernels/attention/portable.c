/* Sized for SSE2's 16 registers. 4 rows x 2 vectors = 8 accumulators, which leaves two registers
 * for the tile's row, one for the broadcast and some for products, as there is no FMA. */
#define KP_TILE_ROWS 4
#define KP_TILE_VECTORS 2
#include "kernels/vec/portable.h"

#include "kernels/attention/attention.inc"
