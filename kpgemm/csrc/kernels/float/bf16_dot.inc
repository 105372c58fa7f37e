/* bf16: dot products of two values of k, with the rows of the panel paired in registers. */

/* Rounds x to bfloat16, ties to even. */
static void stage_bf16(const kp_staging *staging) {
  typedef uint16_t halves __attribute__((vector_size(2 * KP_LANES)));
  const kp_staging from = *staging;
  for (size_t i = 0; i < from.rows; i++) {
    for (size_t k = 0; k < from.depth; k += KP_LANES) {
      vec x = vec_load_some(from.x + (i * from.x_stride) + k, from.depth - k);
      vec_bits bits = (vec_bits)x, rounded = bits + 0x7fff + ((bits >> 16) & 1);
      bits = (vec_bits)vec_select(x != x, (vec)(bits | 0x400000), (vec)rounded);
      halves narrow = __builtin_convertvector(bits >> 16, halves);
      memcpy((char *)from.staged + (i * from.staged_stride) + (k * sizeof(uint16_t)), &narrow,
             sizeof narrow);
    }
  }
}

KP_INLINE int bf16_dot_max_rows(variant v) {
  (void)v;
  return KP_MAX_ROWS;
}

KP_INLINE int bf16_dot_max_vectors(int rows) { return usual_vectors(rows); }
KP_INLINE size_t bf16_dot_unroll(void) { return UNROLL; }

KP_INLINE size_t bf16_dot_step_depth(variant v) {
  (void)v;
  return 2;
}

KP_INLINE position bf16_dot_advanced(variant v, position at, size_t depth) {
  return moved(v, at, depth, depth * sizeof(uint16_t));
}

/* A last odd value of k is widened. */
KP_INLINE void bf16_dot_step(variant v, accumulators sums, position at, size_t depth) {
  vec w[MAX_VECTORS];
  KP_UNROLL for (int j = 0; j < v.vectors; j++) {
    w[j] = depth == 2 ? vec_load_bf16_pairs(weights_at(v, at, j)) : load_w(v, at, j, 1);
  }
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    const vec x = vec_load_all(at.x + (i * at.x_stride));
    KP_UNROLL for (int j = 0; j < v.vectors; j++) {
      sums[i][j] = depth == 2 ? vec_dot_bf16(x, w[j], sums[i][j])
                              : vec_accumulate((vec)((vec_bits)x << 16), w[j], sums[i][j]);
    }
  }
}

#define KP_FAMILY bf16_dot
#include "kernels/float/tile.inc"

static void bf16_dot_16(const kp_tile *tile) { bf16_dot_run(tile, KP_BFLOAT16, 16); }

static kp_tile_shape bf16_dot_shape_16(size_t width, size_t rows) {
  (void)width;
  return bf16_dot_shape(KP_BFLOAT16, 16, rows);
}

static const kp_tile_family BF16_DOT = {.needs = KP_BF16_DOT_FEATURE,
                                        .tile[4] = bf16_dot_16,
                                        .shape = bf16_dot_shape_16,
                                        .stage = stage_bf16};
