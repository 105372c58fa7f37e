/* smlal, for int16 and for int8 on CPUs with no dot product. 5 rows x 4 vectors = 20 accumulators,
 * which leaves one register for each row of x and four for weights. */
#define KP_ROWS 5
#define KP_VECTORS 4
#include "kernels/vec/neon.h"

#include "kernels/integer/kernels.inc"

/* The weights of eight columns at one value of k, times that value of each row. */
KP_INLINE void multiply_eight(int rows, integer_sums sums, int half, int16x8_t w,
                              const int16x8_t *x, int lane) {
  KP_UNROLL for (int i = 0; i < rows; i++) {
    vec_bits *to = &sums[i][2 * (size_t)half];
    to[0] = (vec_bits)vmlal_n_s16((int32x4_t)to[0], vget_low_s16(w), x[i][lane]);
    to[1] = (vec_bits)vmlal_high_n_s16((int32x4_t)to[1], w, x[i][lane]);
  }
}

KP_INLINE void load_rows(int rows, position at, size_t offset, int16x8_t *x) {
  KP_UNROLL for (int i = 0; i < rows; i++) x[i] = (int16x8_t)vec_load(row_at(at, i) + offset);
}

/* The structure loads part a column's two or four values of k. */
KP_INLINE void shorts_round(int rows, int vectors, integer_sums sums, position at) {
  int16x8_t x[KP_ROWS];
  load_rows(rows, at, 0, x);
  KP_UNROLL for (int step = 0; step < STEPS; step++) {
    KP_UNROLL for (int half = 0; half < vectors / 2; half++) {
      const int16x8x2_t w = vld2q_s16((const int16_t *)weights_at(at, step, 2 * half));
      KP_UNROLL for (int k = 0; k < 2; k++)
          multiply_eight(rows, sums, half, w.val[k], x, (2 * step) + k);
    }
  }
}

KP_INLINE void bytes_round(int rows, int vectors, integer_sums sums, position at) {
  int16x8_t x[KP_ROWS];
  KP_UNROLL for (int step = 0; step < STEPS; step++) {
    if (step % 2 == 0) load_rows(rows, at, 8 * (size_t)step, x);
    KP_UNROLL for (int half = 0; half < vectors / 2; half++) {
      const int8x8x4_t w = vld4_s8((const int8_t *)weights_at(at, step, 2 * half));
      KP_UNROLL for (int k = 0; k < 4; k++) {
        multiply_eight(rows, sums, half, vmovl_s8(w.val[k]), x, (step % 2 * 4) + k);
      }
    }
  }
}

#define KP_TILE kp_int8_neon
#define KP_X_FORM BYTES_AS_SHORTS
#define KP_ROUND bytes_round
#include "kernels/integer/tile.inc"

#define KP_TILE kp_int16_neon
#define KP_X_FORM SHORTS
#define KP_ROUND shorts_round
#include "kernels/integer/tile.inc"
