/* The tile of avx512.c, on VNNI's dot products. */
#define KP_TILE_ROWS 8
#define KP_TILE_VECTORS 3
#define KP_HAS_BYTE_DOT 1
#define KP_HAS_SHORT_DOT 1
#include "kernels/vec/avx512.h"

#include "kernels/integer/x86.h"

#include "kernels/attention/narrow.inc"

KP_NARROW_KERNELS(kp_attention_int8_avx512_vnni, BYTES);
KP_NARROW_KERNELS(kp_attention_int16_avx512_vnni, SHORTS);
