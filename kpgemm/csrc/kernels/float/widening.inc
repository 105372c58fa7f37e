/* The plain tile on half-size weights, which also stores them as it widens them. The tiles below it
 * then read float32. On Intel, widening a vector takes as long as two of its multiply-adds. */

KP_INLINE int widening_max_rows(variant v) {
  (void)v;
  return KP_MAX_ROWS;
}

#define widening_max_vectors plain_max_vectors
#define widening_step_depth plain_step_depth
#define widening_unroll plain_unroll

KP_INLINE position widening_advanced(variant v, position at, size_t depth) {
  at.widened += depth * v.width;
  return plain_advanced(v, at, depth);
}

KP_INLINE void widening_step(variant v, accumulators sums, position at, size_t depth) {
  vec w[MAX_VECTORS];
  KP_UNROLL for (size_t j = 0; j < (size_t)v.vectors; j++) {
    w[j] = load_w(v, at, j, depth);
    vec_store(at.widened + (j / v.per_panel * at.widened_stride) + (j % v.per_panel * KP_LANES),
              w[j]);
  }
  multiply_rows(v, sums, at, depth, w);
}

#define KP_FAMILY widening
#define KP_KEEPS_WIDENED
#include "kernels/float/tile.inc"

static void widening_f16(const kp_tile *tile) { widening_run(tile, KP_FLOAT16, 16); }
static void widening_bf16(const kp_tile *tile) { widening_run(tile, KP_BFLOAT16, 16); }

static kp_tile_shape widening_shape_16(size_t width, size_t rows) {
  (void)width;
  return widening_shape(KP_FLOAT16, 16, kp_min(rows, KP_MAX_ROWS));
}

#define KP_OF_WIDENING .shape = widening_shape_16, .widened = &PLAIN_F32
static const kp_tile_family WIDENING_F16 = {.tile[4] = widening_f16, KP_OF_WIDENING};
static const kp_tile_family WIDENING_BF16 = {.tile[4] = widening_bf16, KP_OF_WIDENING};
