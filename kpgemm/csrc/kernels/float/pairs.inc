/* Many rows against few columns, with no shuffle in the loop. Each weight is loaded, and widened,
 * once for all of those rows.
 *
 * An accumulator holds PAIR_ROWS rows x 2 columns. Two neighbouring weights are broadcast from the
 * panel, and x is staged so that a load gives each row's value twice. A tile is 2 or 3 such row
 * groups by KP_LANES columns, and one transpose at the end turns it into rows. */

enum { PAIR_ROWS = KP_LANES / 2, MAX_ROW_GROUPS = 3 };
/* With more rows missing, the rest of a group is better left to the plain tile. */
enum { PAIR_PADDING = (PAIR_ROWS / 2) - 1 };

/* The values of k in a round of the loop. On Intel, its counting takes ports from the FMAs. */
enum { PAIR_ROUND = 8 };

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

/* Where a strip's float32 weights are: in 4-wide panels, or in rows that hold the whole strip. */
typedef struct {
  const char *at;
  size_t four_columns, row; /* steps in bytes */
} pair_weights;

KP_INLINE size_t strip_columns(variant v) { return kp_min((size_t)v.panels * v.width, KP_LANES); }

KP_INLINE void pair_step(variant v, pair_sums sums, const float *x, pair_weights w, size_t k) {
#define SUM(group, j) sums[((size_t)(group) * PAIR_ROWS) + (j)]
#define PAIR(j) \
  (w.at + ((j) / 2 * w.four_columns) + (k * w.row) + ((size_t)(j) % 2 * 2 * sizeof *x))
  const size_t groups = v.rows / PAIR_ROWS;
  x += k / 2 * groups * KP_LANES;
#ifdef KP_THREE_BY_FOUR
  if (groups == 3 && strip_columns(v) == KP_LANES) {
    if (k % 2 == 0) KP_THREE_BY_FOUR(SUM, "vmovsldup", x, PAIR);
    if (k % 2 == 1) KP_THREE_BY_FOUR(SUM, "vmovshdup", x, PAIR);
    return;
  }
#endif
  vec rows[MAX_ROW_GROUPS];
  KP_UNROLL for (size_t g = 0; g < groups; g++) rows[g] =
      vec_load_doubled(x + (g * KP_LANES), k % 2);
  KP_UNROLL for (size_t j = 0; j < strip_columns(v) / 2; j++) {
    vec pair = vec_all_pairs(PAIR(j));
    KP_UNROLL for (size_t g = 0; g < groups; g++) SUM(g, j) =
        vec_accumulate(rows[g], pair, SUM(g, j));
  }
#undef SUM
#undef PAIR
}

KP_INLINE pair_weights pair_weights_at(variant v, position at, const float *widened) {
  if (v.width == 4) return (pair_weights){at.w, at.panel_stride, 4 * sizeof(float)};
  const char *rows = v.dtype == KP_FLOAT32 ? at.w : (const char *)widened;
  return (pair_weights){rows, 4 * sizeof(float), v.width * sizeof(float)};
}

/* Halves go through memory, since a broadcast is free only as a load. This takes up to a round. */
KP_INLINE void widen(variant v, position at, size_t depth, float *widened) {
  KP_UNROLL for (size_t k = 0; k < PAIR_ROUND; k++) {
    if (v.dtype == KP_FLOAT32 || k >= depth) continue;
    vec_store(widened + (k * v.width), load_w(v, moved(v, at, k, 0), 0, 1));
  }
}

KP_INLINE void run_pair_strip(variant v, const kp_tile *tile, size_t column) {
  const size_t rows = v.rows, groups = rows / PAIR_ROWS;
  /* Memory delivers several streams faster than one, so a wide panel is fetched in quarters. */
  const int streams = v.panels * v.width / 4, round_bytes = PAIR_ROUND * 4 * v.w_size;
  const size_t quarter = tile->depth * 4 * v.w_size;
  pair_sums sums;
  KP_UNROLL for (size_t i = 0; i < rows; i++) sums[i] = vec_all(0);
  const char *panel = (const char *)tile->w + (column / v.width * tile->panel_stride);
  position at = {
      .x = tile->x, .w = panel + (column % v.width * v.w_size), .panel_stride = tile->panel_stride};
  float *widened = NULL;
  if (v.dtype != KP_FLOAT32) {
    widened = tile->widened + (column / v.width * v.width * tile->depth) + (column % v.width);
  }
  size_t rounds = tile->depth / PAIR_ROUND;
  /* Where no other tile will read them, two rounds' places are used in turn, and stay in L1. */
  const ptrdiff_t turn = tile->keeps_widened ? 1 : -1;
  ptrdiff_t onward = (ptrdiff_t)PAIR_ROUND * v.width;
  if (rounds) widen(v, at, PAIR_ROUND, widened);
  /* The first rounds fetch two rows of y each, since all at once would stall the loads. */
  const size_t fetched =
      tile->prefetch.outputs && rounds > rows / 2 ? rounds - tile->rows / 2 : rounds;
  cursor next = start_cursor(tile, panel, v.panels, rounds, round_bytes);
  if (column % v.width) next.level = KP_NO_PREFETCH;
  for (; rounds; rounds--) {
    prefetch_round(&next, rounds, streams, v.width == 4 ? at.panel_stride : quarter, round_bytes);
    if (__builtin_expect(rounds > fetched, 0)) {
      prefetch_output(tile, 2 * (rounds - fetched) - 1, column, KP_LANES);
      prefetch_output(tile, 2 * (rounds - fetched) - 2, column, KP_LANES);
    }
    /* A round ahead, since loading what has just been stored is slow. */
    if (v.dtype != KP_FLOAT32 && rounds > 1) {
      widen(v, moved(v, at, PAIR_ROUND, 0), PAIR_ROUND, widened + onward);
    }
    const pair_weights w = pair_weights_at(v, at, widened);
    KP_UNROLL for (size_t k = 0; k < PAIR_ROUND; k++) pair_step(v, sums, (const float *)at.x, w, k);
    at = moved(v, at, PAIR_ROUND, rows * PAIR_ROUND * sizeof(float));
    if (v.dtype != KP_FLOAT32) widened += onward;
    onward *= turn;
    __asm__("" : "+r"(at.x), "+r"(at.w), "+r"(at.panel_stride)); /* as in tile.inc */
  }
#if KP_REGISTERS == 16
  /* Or the compiler moves the sums between registers in each round, to suit the code below. */
  KP_UNROLL for (size_t i = 0; i < rows; i++) __asm__ volatile("" : "+v"(sums[i]));
#endif
  const size_t rest = tile->depth % PAIR_ROUND;
  widen(v, at, rest, widened);
  const pair_weights w = pair_weights_at(v, at, widened);
  KP_UNROLL for (size_t k = 0; k < PAIR_ROUND - 1; k++) {
    if (k < rest) pair_step(v, sums, (const float *)at.x, w, k);
  }

  KP_UNROLL for (size_t g = 0; g < groups; g++) vec_transpose(&sums[g * PAIR_ROWS], 2);
  size_t
      offsets[MAX_ROW_GROUPS * PAIR_ROWS]; /* the padding repeats the last row, and lands on it */
  KP_UNROLL for (size_t i = 0; i < rows; i++) {
    offsets[i] = (i + PAIR_PADDING < rows ? i : kp_min(i, tile->rows - 1)) * tile->output.stride;
  }
  finish(kp_output_at(tile->output, column, column),
         (output_shape){rows, 1, strip_columns(v), strip_columns(v), offsets}, sums);
}

KP_INLINE void run_pair_panels(const kp_tile *tile, kp_dtype dtype, int width, int panels,
                               size_t column) {
  if (row_groups(tile->rows) == 3) {
    run_pair_strip(variant_of(dtype, width, 3 * PAIR_ROWS, panels), tile, column);
  } else {
    run_pair_strip(variant_of(dtype, width, 2 * PAIR_ROWS, panels), tile, column);
  }
}

KP_INLINE void run_pairs(const kp_tile *tile, kp_dtype dtype, int width) {
  const int panels = width < KP_LANES ? KP_LANES / width : 1;
  const size_t columns = tile->panels * width, whole = columns & ~(size_t)(KP_LANES - 1);
  for (size_t column = 0; column < whole; column += KP_LANES) {
    run_pair_panels(tile, dtype, width, panels, column);
  }
  KP_UNROLL for (int fewer = 1; fewer < panels; fewer++) {
    if (columns - whole == (size_t)fewer * width) run_pair_panels(tile, dtype, width, fewer, whole);
  }
}

static void pairs_f32_4(const kp_tile *tile) { run_pairs(tile, KP_FLOAT32, 4); }
static void pairs_f32_16(const kp_tile *tile) { run_pairs(tile, KP_FLOAT32, 16); }
static void pairs_f16_16(const kp_tile *tile) { run_pairs(tile, KP_FLOAT16, 16); }
static void pairs_bf16_16(const kp_tile *tile) { run_pairs(tile, KP_BFLOAT16, 16); }

static kp_tile_shape pairs_shape(size_t width, size_t rows) {
  (void)rows;
  return (kp_tile_shape){PAIR_ROWS, PAIR_PADDING, (size_t)MAX_ROW_GROUPS * PAIR_ROWS,
                         kp_max(width, KP_LANES)};
}

#define KP_OF_PAIRS .shape = pairs_shape, .stage = stage_pairs, .fetches_quarters = true
static const kp_tile_family PAIRS_F32 = {.tile = {[2] = pairs_f32_4, [4] = pairs_f32_16},
                                         KP_OF_PAIRS};
static const kp_tile_family PAIRS_F16 = {
    .tile[4] = pairs_f16_16, .widened = &PAIRS_F32, KP_OF_PAIRS};
static const kp_tile_family PAIRS_BF16 = {
    .tile[4] = pairs_bf16_16, .widened = &PAIRS_F32, KP_OF_PAIRS};
