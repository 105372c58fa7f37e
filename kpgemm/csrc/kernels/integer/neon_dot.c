/* sdot. 5 rows x 4 vectors = 20 accumulators, which leaves one register for each row of x and four
 * for weights. */
#define KP_ROWS 5
#define KP_VECTORS 4
#include "kernels/vec/neon.h"

#include "kernels/integer/kernels.inc"

/* The lane must be a literal. */
KP_INLINE int32x4_t dot_with_lane(int32x4_t sum, int8x16_t w, int8x16_t x, int lane) {
  if (lane == 0) return vdotq_laneq_s32(sum, w, x, 0);
  if (lane == 1) return vdotq_laneq_s32(sum, w, x, 1);
  return lane == 2 ? vdotq_laneq_s32(sum, w, x, 2) : vdotq_laneq_s32(sum, w, x, 3);
}

KP_INLINE void dot_round(int rows, int vectors, integer_sums sums, position at) {
  int8x16_t x[KP_ROWS];
  KP_UNROLL for (int i = 0; i < rows; i++) x[i] = (int8x16_t)vec_load(row_at(at, i));
  KP_UNROLL for (int step = 0; step < STEPS; step++) {
    KP_UNROLL for (int j = 0; j < vectors; j++) {
      const int8x16_t w = (int8x16_t)vec_load(weights_at(at, step, j));
      KP_UNROLL for (int i = 0; i < rows; i++) {
        sums[i][j] = (vec_bits)dot_with_lane((int32x4_t)sums[i][j], w, x[i], step);
      }
    }
  }
}

#define KP_TILE kp_int8_neon_dot
#define KP_X_FORM BYTES
#define KP_ROUND dot_round
#include "kernels/integer/tile.inc"
