/* A tile's two products. Both broadcast elements of K or V, where they lie, against tile rows. */
#include "kernels/attention/upcoming.h"

typedef struct {
  const float *left; /* element (row, step) is at row * row_stride + step * step_stride */
  size_t row_stride, step_stride, rows, steps;
  const float *right, *decay;
  float *result;
  kp_upcoming *upcoming;
} tile_product;

KP_INLINE void multiply_rows(tile_product p, size_t first, int rows, int vectors) {
  const size_t width = (size_t)vectors * KP_LANES;
  float *result = p.result + (first * width);
  vec sums[KP_TILE_ROWS][KP_TILE_VECTORS];
  KP_UNROLL for (int v = 0; v < vectors; v++) {
    const size_t lane = (size_t)v * KP_LANES;
    KP_UNROLL for (int r = 0; r < rows; r++) {
      sums[r][v] =
          p.decay ? vec_load(result + (r * width) + lane) * vec_load(p.decay + lane) : vec_all(0);
    }
  }
  const float *left = p.left + (first * p.row_stride), *right = p.right;
  const float *end = right + (p.steps * width);
  do { /* a loop that might not run makes compilers copy the sums about */
    vec lanes[KP_TILE_VECTORS];
    KP_UNROLL for (int v = 0; v < vectors; v++) lanes[v] = vec_load(right + ((size_t)v * KP_LANES));
    KP_UNROLL for (int r = 0; r < rows; r++) {
      const vec element = vec_load_all(left + (r * p.row_stride));
      KP_UNROLL for (int v = 0; v < vectors; v++) {
        sums[r][v] = vec_fma(element, lanes[v], sums[r][v]);
      }
    }
    left += p.step_stride;
    right += width;
  } while (right != end);
  KP_UNROLL for (int r = 0; r < rows; r++) {
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      vec_store(result + (r * width) + ((size_t)v * KP_LANES), sums[r][v]);
    }
  }
}

KP_INLINE void multiply_vectors(tile_product p, int vectors) {
  size_t row = 0;
  /* With 6 rows at a time, the last 8 are faster as 4 + 4 than as 6 + 2. */
  for (; row + KP_TILE_ROWS <= p.rows && (KP_TILE_ROWS != 6 || row + 8 != p.rows);
       row += KP_TILE_ROWS) {
    if (p.upcoming->pace) prefetch_some(p.upcoming);
    multiply_rows(p, row, KP_TILE_ROWS, vectors);
  }
  for (; row + 4 <= p.rows; row += 4) multiply_rows(p, row, 4, vectors);
  for (; row < p.rows; row++) multiply_rows(p, row, 1, vectors);
}

KP_INLINE void multiply(tile_product p, size_t width) {
  KP_UNROLL for (int vectors = 1; vectors <= KP_TILE_VECTORS; vectors++) {
    if (width == (size_t)vectors * KP_LANES) multiply_vectors(p, vectors);
  }
}

static void score(kp_rows keys, const float *queries, float *scores, size_t width,
                  kp_upcoming *upcoming) {
  multiply((tile_product){keys.data, keys.stride, 1, keys.rows, keys.columns, queries, NULL, scores,
                          upcoming},
           width);
}

static void mix(kp_rows values, const float *weights, const float *decay, float *sums, size_t width,
                kp_upcoming *upcoming) {
  multiply((tile_product){values.data, 1, values.stride, values.columns, values.rows, weights,
                          decay, sums, upcoming},
           width);
}
