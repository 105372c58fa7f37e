/* smmla, which multiplies two rows by two columns over eight values of k. 6 rows x 4 vectors = 24
 * accumulators, which leaves one register for each two rows of x and four for weights. */
#define KP_ROWS 6
#define KP_VECTORS 4
#include "kernels/vec/neon.h"

#include "kernels/integer/kernels.inc"

/* sums[i][j] holds rows i and i + 1 at the first two columns of vector j, and sums[i + 1][j] at the
 * other two. A last odd row takes dot products as it is. */
KP_INLINE void matrix_round(int rows, int vectors, integer_sums sums, position at) {
  KP_UNROLL for (int step = 0; step < STEPS; step += 2) {
    int8x16_t x[KP_ROWS / 2];
    KP_UNROLL for (int i = 0; i < rows; i += 2) {
      const int8_t *first = (const int8_t *)row_at(at, i) + (4 * (size_t)step);
      const int8_t *second = (const int8_t *)row_at(at, i + (i + 1 < rows)) + (4 * (size_t)step);
      x[i / 2] = vcombine_s8(vld1_s8(first), vld1_s8(second));
    }
    KP_UNROLL for (int j = 0; j < vectors; j++) {
      const int32x4_t a = (int32x4_t)vec_load(weights_at(at, step, j));
      const int32x4_t b = (int32x4_t)vec_load(weights_at(at, step + 1, j));
      const int8x16_t w[2] = {(int8x16_t)vzip1q_s32(a, b), (int8x16_t)vzip2q_s32(a, b)};
      KP_UNROLL for (int i = 0; i < rows / 2 * 2; i++) {
        sums[i][j] = (vec_bits)vmmlaq_s32((int32x4_t)sums[i][j], x[i / 2], w[i % 2]);
      }
      if (rows % 2) {
        const int32x4_t half =
            vdotq_laneq_s32((int32x4_t)sums[rows - 1][j], (int8x16_t)a, x[rows / 2], 0);
        sums[rows - 1][j] = (vec_bits)vdotq_laneq_s32(half, (int8x16_t)b, x[rows / 2], 1);
      }
    }
  }
}

KP_INLINE void into_rows(int rows, int vectors, integer_sums sums, position at) {
  (void)at;
  KP_UNROLL for (int i = 0; i + 1 < rows; i += 2) {
    KP_UNROLL for (int j = 0; j < vectors; j++) {
      const uint64x2_t left = (uint64x2_t)sums[i][j], right = (uint64x2_t)sums[i + 1][j];
      sums[i][j] = (vec_bits)vzip1q_u64(left, right);
      sums[i + 1][j] = (vec_bits)vzip2q_u64(left, right);
    }
  }
}

#define KP_TILE kp_int8_neon_i8mm
#define KP_X_FORM BYTES
#define KP_ROUND matrix_round
#define KP_AFTER_ROUNDS into_rows
#include "kernels/integer/tile.inc"
