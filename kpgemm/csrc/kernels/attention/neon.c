/* 32 registers. 4 rows x 4 vectors = 16 accumulators, which fill four pipes, and leave room to load
 * a step's operands ahead. */
#define KP_TILE_ROWS 4
#define KP_TILE_VECTORS 4
#include "kernels/vec/neon.h"

#include "kernels/attention/attention.inc"

#define KP_HAS_BFLOAT_DOT 1
#include "kernels/attention/narrow.inc"

KP_NARROW_KERNELS(kp_attention_bf16_neon, BFLOATS);
