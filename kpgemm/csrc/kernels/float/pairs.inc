/* 4-wide panels against many rows, with no shuffle in the loop.
 *
 * An accumulator holds PAIR_ROWS rows x 2 columns. Two neighbouring weights are broadcast from the
 * panel, and x is staged so that a load gives each row's value twice. A tile is 2 or 3 such row
 * groups by KP_LANES columns, and one transpose at the end turns it into rows. */

enum { PAIR_ROWS = KP_LANES / 2, PAIR_PANELS = KP_LANES / 4, MAX_ROW_GROUPS = 3 };
/* With more rows missing, the rest of a group is better left to the plain tile. */
enum { PAIR_PADDING = (PAIR_ROWS / 2) - 1 };

KP_INLINE size_t row_groups(size_t rows) { return rows > 2 * (size_t)PAIR_ROWS ? 3 : 2; }

/* For each two values of k, one vector for each row group: row 0's two values, row 1's, ... */
static void stage_pairs(const kp_staging *staging) {
  const kp_staging from = *staging;
  const size_t groups = row_groups(from.rows);
  for (size_t group = 0; group < groups; group++) {
    const float *rows[PAIR_ROWS];
    KP_UNROLL for (size_t i = 0; i < PAIR_ROWS; i++) {
      size_t row = (group * PAIR_ROWS) + i; /* padding repeats the last row */
      rows[i] = from.x + ((row < from.rows ? row : from.rows - 1) * from.x_stride);
    }
    float *to = (float *)from.staged + (group * KP_LANES);
    for (size_t k = 0; k < from.depth; k += KP_LANES, to += groups * PAIR_ROWS * KP_LANES) {
      vec square[PAIR_ROWS];
      KP_UNROLL for (int i = 0; i < PAIR_ROWS; i++) {
        square[i] = vec_load_some(rows[i] + k, from.depth - k);
      }
      vec_transpose(square, 2);
      KP_UNROLL for (size_t i = 0; i < PAIR_ROWS; i++) {
        vec_store(to + (i * groups * KP_LANES), square[i]);
      }
    }
  }
}

typedef vec pair_sums[MAX_ROW_GROUPS * PAIR_ROWS];

KP_INLINE void pair_step(size_t groups, pair_sums sums, const float *x, const char *w,
                         size_t panel_stride, size_t k) {
#define SUM(group, j) sums[((size_t)(group) * PAIR_ROWS) + (j)]
#define PAIR(j) (w + ((j) / 2 * panel_stride) + (((4 * k) + ((size_t)(j) % 2 * 2)) * sizeof *x))
  x += k / 2 * groups * KP_LANES;
#ifdef KP_THREE_BY_FOUR
  if (groups == 3) {
    if (k % 2 == 0) KP_THREE_BY_FOUR(SUM, "vmovsldup", x, "vpbroadcastq", "vpbroadcastq", PAIR);
    if (k % 2 == 1) KP_THREE_BY_FOUR(SUM, "vmovshdup", x, "vpbroadcastq", "vpbroadcastq", PAIR);
    return;
  }
#endif
  vec rows[MAX_ROW_GROUPS];
  KP_UNROLL for (size_t g = 0; g < groups; g++) rows[g] =
      vec_load_doubled(x + (g * KP_LANES), k % 2);
  KP_UNROLL for (size_t j = 0; j < PAIR_ROWS; j++) {
    vec pair = vec_all_pairs(PAIR(j));
    KP_UNROLL for (size_t g = 0; g < groups; g++) SUM(g, j) =
        vec_accumulate(rows[g], pair, SUM(g, j));
  }
#undef SUM
#undef PAIR
}

KP_INLINE void run_pair_strip(size_t groups, const kp_tile *tile, size_t panel) {
  const size_t rows = groups * PAIR_ROWS;
  size_t panel_stride = tile->panel_stride;
  pair_sums sums;
  KP_UNROLL for (size_t i = 0; i < rows; i++) sums[i] = vec_all(0);
  const float *x = tile->x;
  const char *w = (const char *)tile->w + (panel * panel_stride);
  size_t rounds = tile->depth / UNROLL;
  /* The first rounds fetch a row of y each, since so many at once would stall the loads. */
  const size_t fetched = tile->prefetch.outputs && rounds > rows ? rounds - tile->rows : rounds;
  for (cursor next = start_cursor(tile, w, PAIR_PANELS, rounds, KP_CACHE_LINE); rounds; rounds--) {
    prefetch_round(&next, rounds, PAIR_PANELS, panel_stride, KP_CACHE_LINE);
    if (rounds > fetched) prefetch_output(tile, rounds - fetched - 1, panel * 4, KP_LANES);
    KP_UNROLL for (size_t k = 0; k < UNROLL; k++) {
      pair_step(groups, sums, x, w, panel_stride, k);
    }
    x += rows * UNROLL;
    w += KP_CACHE_LINE;
    __asm__("" : "+r"(x), "+r"(w), "+r"(panel_stride)); /* as in tile.inc */
  }
  KP_UNROLL for (size_t k = 0; k < UNROLL - 1; k++) {
    if (k < tile->depth % UNROLL) pair_step(groups, sums, x, w, panel_stride, k);
  }

  KP_UNROLL for (size_t g = 0; g < groups; g++) vec_transpose(&sums[g * PAIR_ROWS], 2);
  write_output(output_at(tile, panel * 4), (output_shape){rows, 1, KP_LANES, PAIR_PADDING}, sums);
}

static void pairs_4(const kp_tile *tile) {
  if (row_groups(tile->rows) == 3) {
    for (size_t panel = 0; panel < tile->panels; panel += PAIR_PANELS)
      run_pair_strip(3, tile, panel);
  } else {
    for (size_t panel = 0; panel < tile->panels; panel += PAIR_PANELS)
      run_pair_strip(2, tile, panel);
  }
}

static kp_tile_shape pairs_shape(size_t width, size_t rows) {
  (void)width, (void)rows;
  return (kp_tile_shape){PAIR_ROWS, PAIR_PADDING, (size_t)MAX_ROW_GROUPS * PAIR_ROWS, KP_LANES};
}

static const kp_tile_family PAIRS = {
    .tile[2] = pairs_4, .shape = pairs_shape, .stage = stage_pairs, .takes_whole_strips = true};
