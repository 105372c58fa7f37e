/* The tile of neon.c, on sdot and udot. */
#define KP_TILE_ROWS 4
#define KP_TILE_VECTORS 4
#define KP_HAS_BYTE_DOT 1
#include "kernels/vec/neon.h"

#include "kernels/attention/narrow.inc"

KP_NARROW_KERNELS(kp_attention_int8_neon_dot, BYTES);
