/* 4-wide panels against few rows, where loading the weights is the limit.
 *
 * The plain tile takes a shuffle for each row to spread x. Here one load spreads two rows, each
 * over two of a panel's four columns, and one shuffle makes them change places. */

#define KP_TWIN_LANE(i, half) \
  (((i) / 2 % 2 * KP_LANES) + (((2 * (half)) + ((i) % 2)) * KP_LANES / 4) + ((i) / 4))
#define KP_ONE_TWIN(i, unused) ((i) + ((i) / 2 % 2 * KP_LANES))

/* For each two steps, one vector for each two rows. Every four lanes hold the first row at one
 * value of k of each step, then the second row. A last odd row is its own twin. */
static void stage_twins(const kp_staging *staging) {
  const kp_staging from = *staging;
  const size_t twins = (from.rows + 1) / 2, step = twins * KP_LANES;
  for (size_t i = 0; i < twins; i++) {
    const float *first = from.x + (2 * i * from.x_stride);
    const float *second = (2 * i) + 1 < from.rows ? first + from.x_stride : first;
    float *to = (float *)from.staged + (i * KP_LANES);
    for (size_t k = 0; k < from.depth; k += KP_LANES, to += 2 * step) {
      vec a = vec_load_some(first + k, from.depth - k),
          b = vec_load_some(second + k, from.depth - k);
      vec_store(to, KP_SHUFFLE(a, b, KP_TWIN_LANE, 0));
      vec_store(to + step, KP_SHUFFLE(a, b, KP_TWIN_LANE, 1));
    }
  }
}

KP_INLINE int twins_max_rows(variant v) {
  (void)v;
  return KP_TWIN_ROWS;
}

/* A third stream, where it fits, reads memory a quarter faster. */
KP_INLINE int twins_max_vectors(int rows) {
  return KP_LANES == 16 && usual_vectors(rows) == 2 && rows <= 8 ? 3 : usual_vectors(rows);
}

KP_INLINE size_t twins_step_depth(variant v) { return v.groups; }
KP_INLINE size_t twins_unroll(void) { return UNROLL; }

/* A staged vector holds two steps, so `at` must stand at an even one. */
KP_INLINE position twins_advanced(variant v, position at, size_t depth) {
  const size_t steps = depth / v.groups, twins = (v.rows + 1) / 2;
  at.is_odd_step = steps % 2;
  return moved(v, at, depth, steps / 2 * twins * sizeof(vec));
}

KP_INLINE void twins_step(variant v, accumulators sums, position at, size_t depth) {
  vec w[MAX_VECTORS], x = {0};
  KP_UNROLL for (int j = 0; j < v.vectors; j++) w[j] = load_w(v, at, j, depth);
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    x = i % 2 ? vec_swap_pairs(x)
              : vec_load_doubled((const float *)at.x + ((size_t)i / 2 * KP_LANES), at.is_odd_step);
    KP_UNROLL for (int j = 0; j < v.vectors; j++) sums[i][j] = vec_accumulate(x, w[j], sums[i][j]);
  }
}

/* Each sum has two columns of one row and two of its twin. */
KP_INLINE void part_twins(const kp_tile *tile, output_shape shape, size_t column, vec *results) {
  (void)tile, (void)column;
  KP_UNROLL for (size_t i = shape.across; i < shape.rows * shape.across; i++) {
    if (i / shape.across % 2 == 0) continue;
    const vec straight = results[i - shape.across], crossed = results[i];
    results[i - shape.across] = KP_SHUFFLE(straight, crossed, KP_ONE_TWIN, 0);
    results[i] = KP_SHUFFLE(crossed, straight, KP_ONE_TWIN, 0);
  }
}

#define KP_FAMILY twins
#define KP_CORRECT part_twins
#include "kernels/float/tile.inc"

static void twins_4(const kp_tile *tile) { twins_run(tile, KP_FLOAT32, 4); }

static kp_tile_shape twins_shape_4(size_t width, size_t rows) {
  (void)width;
  return twins_shape(KP_FLOAT32, 4, rows);
}

static const kp_tile_family TWINS = {
    .tile[2] = twins_4, .shape = twins_shape_4, .stage = stage_twins};
