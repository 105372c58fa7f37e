/* 4-wide panels against few rows, with no shuffle in the loop.
 *
 * The plain tile takes a shuffle for each row to spread x. Here x is staged with two rows taking
 * turns in the lanes, and meets first the even columns, each loaded twice, and then the odd. */

#define KP_TWIN_LANE(i, half) \
  (((i) % 2 * KP_LANES) + (((2 * (half)) + ((i) / 2 % 2)) * KP_LANES / 4) + ((i) / 4))

/* For each two steps, one vector for each two rows. Every four lanes hold both rows at one value of
 * k of the first step, then at one of the second. A last odd row is its own twin. */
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
  return moved(v, at, depth, (steps / 2 * twins * sizeof(vec)) + (steps % 2 * 2 * sizeof(float)));
}

KP_INLINE void twins_step(variant v, accumulators sums, position at, size_t depth) {
#define SUM(twins, j) sums[(2 * (twins)) + ((j) % 2)][(j) / 2]
#define PANEL(j) ((const float *)(at.w + ((j) / 2 * at.panel_stride)))
  const bool whole = depth == (size_t)v.groups;
#ifdef KP_THREE_BY_FOUR
  if (v.rows == 6 && v.vectors == 2 && whole) {
    KP_THREE_BY_FOUR(SUM, "vmovddup", at.x, "vmovsldup", "vmovshdup", PANEL);
    return;
  }
#endif
  /* Whichever of x and w has fewer vectors is held, and the other passes through one register. */
  const int twins = v.rows / 2, halves = 2 * v.vectors;
  vec x[MAX_TILE_ROWS / 2], w[2 * MAX_VECTORS];
  KP_UNROLL for (int n = 0; n < twins * halves; n++) {
    const int i = twins > halves ? n / halves : n % twins;
    const int j = twins > halves ? n % halves : n / twins;
    if (j == 0) x[i] = vec_load_even_pairs(at.x + (i * sizeof(vec)));
    if (i == 0) {
      w[j] = whole ? vec_load_doubled(PANEL(j), j % 2)
                   : vec_doubled(load_w(v, at, j / 2, depth), j % 2);
    }
    SUM(i, j) = vec_accumulate(x[i], w[j], SUM(i, j));
  }
  if (v.rows % 2) { /* its own twin, and so spread */
    vec *last = sums[v.rows - 1], spread = vec_load_even_pairs(at.x + (twins * sizeof(vec)));
    KP_UNROLL for (int j = 0; j < v.vectors; j++) {
      last[j] = vec_accumulate(spread, load_w(v, at, j, depth), last[j]);
    }
  }
#undef SUM
#undef PANEL
}

/* Turns the even and the odd columns of two rows into the two rows. */
KP_INLINE void part_twins(const kp_tile *tile, output_shape shape, size_t column, vec *results) {
  (void)tile, (void)column;
  KP_UNROLL for (size_t i = shape.across; i < shape.rows * shape.across; i++) {
    if (i / shape.across % 2) vec_exchange(&results[i - shape.across], &results[i], 1);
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
