/* The plain tile: rows of x, read in place, against panels of any width and type.
 *
 * Where a vector of weights holds several values of k, x is spread to match. Width 1 is thus a dot
 * product. */

#ifndef KP_MAX_TALL_ROWS
#define KP_MAX_TALL_ROWS KP_MAX_ROWS
#endif

KP_INLINE int plain_max_rows(variant v) {
  return v.groups > 1 ? KP_MAX_SPREAD_ROWS : KP_MAX_TALL_ROWS;  // NOLINT(bugprone-branch-clone)
}
KP_INLINE int plain_max_vectors(int rows) { return usual_vectors(rows); }
KP_INLINE size_t plain_step_depth(variant v) { return v.groups; }
KP_INLINE size_t plain_unroll(void) { return UNROLL; }

KP_INLINE position plain_advanced(variant v, position at, size_t depth) {
  return moved(v, at, depth, depth * sizeof(float));
}

KP_INLINE vec load_x(variant v, const float *x, size_t depth) {
  if (v.groups == 1) return vec_load_all(x);
  if (v.width == 1) return vec_load_some(x, depth);
  if (depth >= (size_t)v.groups) return vec_spread(x, v.width);
  float padded[KP_LANES];
  vec_store(padded, vec_load_first(x, depth));
  return vec_spread(padded, v.width);
}

KP_INLINE void multiply_rows(variant v, accumulators sums, position at, size_t depth,
                             const vec *w) {
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    vec x = load_x(v, (const float *)(at.x + (i * at.x_stride)), depth);
    KP_UNROLL for (int j = 0; j < v.vectors; j++) sums[i][j] = vec_accumulate(x, w[j], sums[i][j]);
  }
}

KP_INLINE void plain_step(variant v, accumulators sums, position at, size_t depth) {
  vec w[MAX_VECTORS];
  KP_UNROLL for (int j = 0; j < v.vectors; j++) w[j] = load_w(v, at, j, depth);
  multiply_rows(v, sums, at, depth, w);
}

#define KP_FAMILY plain
#include "kernels/float/tile.inc"

static void f32_1(const kp_tile *tile) { plain_run(tile, KP_FLOAT32, 1); }
static void f32_2(const kp_tile *tile) { plain_run(tile, KP_FLOAT32, 2); }
static void f32_4(const kp_tile *tile) { plain_run(tile, KP_FLOAT32, 4); }
static void f32_8(const kp_tile *tile) { plain_run(tile, KP_FLOAT32, 8); }
static void f32_16(const kp_tile *tile) { plain_run(tile, KP_FLOAT32, 16); }
static void f16_1(const kp_tile *tile) { plain_run(tile, KP_FLOAT16, 1); }
static void f16_2(const kp_tile *tile) { plain_run(tile, KP_FLOAT16, 2); }
static void f16_4(const kp_tile *tile) { plain_run(tile, KP_FLOAT16, 4); }
static void f16_8(const kp_tile *tile) { plain_run(tile, KP_FLOAT16, 8); }
static void f16_16(const kp_tile *tile) { plain_run(tile, KP_FLOAT16, 16); }
static void bf16_1(const kp_tile *tile) { plain_run(tile, KP_BFLOAT16, 1); }
static void bf16_2(const kp_tile *tile) { plain_run(tile, KP_BFLOAT16, 2); }
static void bf16_4(const kp_tile *tile) { plain_run(tile, KP_BFLOAT16, 4); }
static void bf16_8(const kp_tile *tile) { plain_run(tile, KP_BFLOAT16, 8); }
static void bf16_16(const kp_tile *tile) { plain_run(tile, KP_BFLOAT16, 16); }

/* A constant width turns divisions into shifts, which a small product notices. */
KP_INLINE kp_tile_shape shape_of(kp_dtype dtype, size_t width, size_t rows) {
  kp_tile_shape shape = width == 1    ? plain_shape(dtype, 1, rows)
                        : width == 4  ? plain_shape(dtype, 4, rows)
                        : width == 16 ? plain_shape(dtype, 16, rows)
                                      : plain_shape(dtype, (int)width, rows);
  /* A tall tile loads each weight once, but several of them wait for x to come from L2. */
  if (rows > shape.max_rows) shape.max_rows = kp_min(shape.max_rows, KP_MAX_ROWS);
  return shape;
}

static kp_tile_shape f32_shape(size_t width, size_t rows) {
  return shape_of(KP_FLOAT32, width, rows);
}

static kp_tile_shape half_shape(size_t width, size_t rows) {
  return shape_of(KP_FLOAT16, width, rows);
}

static const kp_tile_family PLAIN_F32 = {.tile = {f32_1, f32_2, f32_4, f32_8, f32_16},
                                         .shape = f32_shape};
static const kp_tile_family PLAIN_F16 = {.tile = {f16_1, f16_2, f16_4, f16_8, f16_16},
                                         .shape = half_shape};
static const kp_tile_family PLAIN_BF16 = {.tile = {bf16_1, bf16_2, bf16_4, bf16_8, bf16_16},
                                          .shape = half_shape};
