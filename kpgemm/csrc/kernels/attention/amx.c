/* The tile of avx512.c. AMX's registers 0 to 2 hold the sums of 16 rows, 3 holds those rows of K or
 * V, and 4 to 6 the tile's three vectors. */
#define KP_TILE_VECTORS 3
#define KP_ON_AMX 1
#include "kernels/vec/avx512.h"

#include "kernels/attention/narrow.inc"

KP_NARROW_KERNELS(kp_attention_int8_amx, BYTES);
KP_NARROW_KERNELS(kp_attention_bf16_amx, BFLOATS);
