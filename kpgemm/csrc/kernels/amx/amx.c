/* Eight registers of 16 rows x 64 bytes. The tile is 32 x 32: four sums, two of x and two of
 * weights. */
#include "kernels/amx/amx.h"

#include "kernels/vec/avx512.h"

// clang-format off
#include "kernels/amx/tile.inc"
#include "kernels/amx/int8.inc"
#include "kernels/amx/bf16.inc"
#include "kernels/amx/split.inc"
// clang-format on
