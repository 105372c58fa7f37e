/* f32-fast: x0 w0 + x1 w1 as (x0 + w1)(x1 + w0), less a term for the row and one for the column.
 * That is one FMA and two additions, which on some CPUs have pipes of their own. */

/* The values of k in one round of the loop: whole steps that fit a vector. */
enum { WINOGRAD_ROUND = 3 * KP_LANES / 4 };

static float sum_squares(const float *values, size_t count) {
  vec sums[UNROLL] = {{0}};
  size_t i = 0;
  for (; i + ((size_t)UNROLL * KP_LANES) <= count; i += (size_t)UNROLL * KP_LANES) {
    KP_UNROLL for (size_t u = 0; u < UNROLL; u++) {
      vec value = vec_load(values + i + (u * KP_LANES));
      sums[u] = vec_fma(value, value, sums[u]);
    }
  }
  for (; i < count; i += KP_LANES) {
    vec value = vec_load_some(values + i, count - i);
    sums[0] = vec_fma(value, value, sums[0]);
  }
  return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

#define KP_STARTS_STEP(i, end) (-((i) % 3 == 0 && (i) < (end)))

/* Scales each row to the weights' size and sums its x0 * x1. The rows take turns, a round at a
 * time, so that the tile reads one stream; each store's surplus is overwritten by the next. */
static void stage_winograd(const kp_staging *staging) {
  const kp_staging from = *staging;
  const size_t paired = from.depth - (from.depth % 3);
  float *to = from.staged;
  vec pairs[KP_WINOGRAD_ROWS] = {{0}};
  for (size_t k = 0; k < from.depth; k += WINOGRAD_ROUND) {
    KP_UNROLL for (size_t i = 0; i < KP_WINOGRAD_ROWS; i++) {
      if (i >= from.rows) continue;
      const float *x = from.x + (i * from.x_stride) + k, scale = from.row_terms[i].scale;
      vec scaled = vec_load_some(x, from.depth - k) * scale;
      vec_store(to, scaled);
      to += WINOGRAD_ROUND;
      /* A first value that is past the last whole step meets a zero. */
      if (k < paired) pairs[i] = vec_fma(scaled, vec_load_some(x + 1, paired - k - 1), pairs[i]);
    }
  }
  const vec_mask firsts = {KP_EACH_LANE(KP_STARTS_STEP, WINOGRAD_ROUND)};
  KP_UNROLL for (size_t i = 0; i < KP_WINOGRAD_ROWS; i++) {
    if (i >= from.rows) continue;
    from.row_terms[i].term =
        vec_sum(vec_select(firsts, pairs[i], vec_all(0))) * from.row_terms[i].scale;
  }
}

KP_INLINE int winograd_max_rows(variant v) {
  (void)v;
  return KP_WINOGRAD_ROWS;
}

KP_INLINE int winograd_max_vectors(int rows) {
  (void)rows;
  return 2;
}

KP_INLINE size_t winograd_step_depth(variant v) {
  (void)v;
  return 3;
}

KP_INLINE size_t winograd_unroll(void) { return WINOGRAD_ROUND / 3; }

/* By a whole round, which passes every row's share of the stream, or within one. */
KP_INLINE position winograd_advanced(variant v, position at, size_t depth) {
  return moved(v, at, depth, (depth == WINOGRAD_ROUND ? v.rows * depth : depth) * sizeof(float));
}

KP_INLINE void multiply_add_pair(variant v, accumulators sums, position at) {
  const position next = plain_advanced(v, at, 1);
  vec w0[MAX_VECTORS], w1[MAX_VECTORS];
  KP_UNROLL for (int j = 0; j < v.vectors; j++) {
    w0[j] = load_w(v, at, j, 1);
    w1[j] = load_w(v, next, j, 1);
  }
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    vec x0 = vec_load_all(at.x + (i * at.x_stride)), x1 = vec_load_all(next.x + (i * at.x_stride));
    KP_UNROLL for (int j = 0; j < v.vectors; j++) {
      sums[i][j] = vec_accumulate(x0 + w1[j], x1 + w0[j], sums[i][j]);
    }
  }
}

/* A pair, then a plain term; at the end of k, plain terms alone. */
KP_INLINE void winograd_step(variant v, accumulators sums, position at, size_t depth) {
  at.x_stride = WINOGRAD_ROUND * sizeof(float);
  if (depth == 3) multiply_add_pair(v, sums, at);
  for (size_t k = depth == 3 ? 2 : 0; k < depth; k++) {
    plain_step(v, sums, plain_advanced(v, at, k), 1);
  }
}

KP_INLINE void subtract_terms(const kp_tile *tile, output_shape shape, size_t column,
                              vec *results) {
  KP_UNROLL for (size_t i = 0; i < shape.rows * shape.across; i++) {
    const kp_row_terms *row = &tile->row_terms[i / shape.across];
    vec terms = vec_fma(vec_load(tile->column_terms + column + (i % shape.across * KP_LANES)),
                        vec_all(tile->column_share), vec_all(row->term));
    results[i] = (results[i] - terms) * row->unscale;
  }
}

#define KP_FAMILY winograd
#define KP_CORRECT subtract_terms
#include "kernels/float/tile.inc"

static void winograd_16(const kp_tile *tile) { winograd_run(tile, KP_FLOAT32, 16); }

static kp_tile_shape winograd_shape_16(size_t width, size_t rows) {
  (void)width;
  return winograd_shape(KP_FLOAT32, 16, rows);
}

static const kp_tile_family WINOGRAD = {.tile[4] = winograd_16,
                                        .shape = winograd_shape_16,
                                        .stage = stage_winograd,
                                        .sum_squares = sum_squares};
