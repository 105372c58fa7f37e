/* 16 registers. 6 rows x 2 vectors = 12 accumulators, which leaves two registers for the tile's row
 * and one for the broadcast. */
#define KP_TILE_ROWS 6
#define KP_TILE_VECTORS 2
#include "kernels/vec/avx2.h"

#include "kernels/attention/attention.inc"

#define KP_HAS_SHORT_DOT 1
#include "kernels/integer/x86.h"

#include "kernels/attention/narrow.inc"

KP_NARROW_KERNELS(kp_attention_int16_avx2, SHORTS);
