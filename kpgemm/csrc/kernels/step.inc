/* One step of the tile body: rows of x against panels of any width and type.
 *
 * A vector of weights is always a plain load from the panel. Where the panel is narrower than a
 * vector, that load holds several values of k, so x is spread to match and the lane groups are
 * added once, at the end. Width 1 is thus a dot product.
 *
 * Spreading takes a shuffle for each row. KP_TWINS avoids it: x is staged with two rows taking
 * turns in the lanes, and meets first the even columns, each loaded twice, and then the odd. */

enum { MAX_TILE_ROWS = 12, MAX_VECTORS = 4, UNROLL = 4 };
/* The values of k in one round of Winograd's loop: whole steps that fit a vector. */
enum { WINOGRAD_ROUND = 3 * KP_LANES / 4 };

/* Constant wherever it is used. */
typedef struct {
  kp_method method;
  int width, rows, panels;
  int vectors;        /* in one row of accumulators */
  int per_panel;      /* vectors across one panel */
  int groups;         /* values of k in one vector of weights */
  int step;           /* values of k in one step */
  int x_size, w_size; /* bytes for each value of k: in the stream of x, and in one column */
} variant;

KP_INLINE variant variant_of(kp_method method, int width, int rows, int panels) {
  const int per_panel = width > KP_LANES ? width / KP_LANES : 1;
  const int groups = width < KP_LANES ? KP_LANES / width : 1;
  const bool is_half = method == KP_PLAIN_F16 || method == KP_PLAIN_BF16 || method == KP_BF16_DOT;
  const int step = method == KP_WINOGRAD ? 3 : (method == KP_BF16_DOT ? 2 : groups);
  return (variant){method,
                   width,
                   rows,
                   panels,
                   panels * per_panel,
                   per_panel,
                   groups,
                   step,
                   .x_size = method == KP_BF16_DOT ? 2 : 4,
                   .w_size = is_half ? 2 : 4};
}

/* The panels that a tile takes at once, where there are that many. */
KP_INLINE int panels_at_once(kp_method method, int width, int rows) {
  bool comes_in_runs =
      width == 16 || (width == 4 && variant_of(method, width, rows, 1).w_size == 4);
  int vectors = method != KP_WINOGRAD && rows <= KP_MAX_WIDE_ROWS ? MAX_VECTORS : 2;
  /* A third stream, where it fits, reads memory a quarter faster. */
  if (method == KP_TWINS && KP_LANES == 16 && vectors == 2 && rows <= 8) vectors = 3;
  int per_panel = variant_of(method, width, rows, 1).per_panel;
  return comes_in_runs && vectors > per_panel ? vectors / per_panel : 1;
}

KP_INLINE int max_rows(kp_method method, int width) {
#ifdef KP_WINOGRAD_ROWS
  if (method == KP_WINOGRAD) return KP_WINOGRAD_ROWS;
#endif
#ifdef KP_HAS_PAIRS
  if (method == KP_TWINS) return KP_TWIN_ROWS;
#endif
  bool spreads = variant_of(method, width, 1, 1).groups > 1;
  return spreads ? KP_MAX_SPREAD_ROWS : KP_MAX_ROWS;  // NOLINT(bugprone-branch-clone)
}

typedef vec accumulators[MAX_TILE_ROWS][MAX_VECTORS];

typedef struct {
  const char *x, *w;
  size_t x_stride, panel_stride;
} position;

/* Twins are staged two steps to a vector, so for them `at` must stand at an even step. */
KP_INLINE position advanced(variant v, position at, size_t depth) {
  const size_t steps = depth / v.step, twins = (v.rows + 1) / 2;
  at.x += v.method == KP_TWINS ? (steps / 2 * twins * sizeof(vec)) + (steps % 2 * 2 * sizeof(float))
                               : depth * v.x_size;
  at.w += depth * v.width * v.w_size;
  return at;
}

/* Vector j of the tile's weights, for `depth` values of k. Only a last step is short. */
KP_INLINE vec load_w(variant v, position at, size_t j, size_t depth) {
  const char *from =
      at.w + (j / v.per_panel * at.panel_stride) + (j % v.per_panel * KP_LANES * v.w_size);
  const bool whole = depth >= (size_t)v.groups;
  if (v.w_size == 4) {
    return whole ? vec_load(from) : vec_load_first((const float *)from, depth * v.width);
  }
#ifdef KP_HAS_BF16_DOT
  if (v.method == KP_BF16_DOT && depth == 2) return vec_load_bf16_pairs(from);
#endif
  uint16_t padded[KP_LANES] = {0};
  if (!whole) from = memcpy(padded, from, depth * v.width * sizeof *padded);
  return v.method == KP_PLAIN_F16 ? vec_load_f16(from) : vec_load_bf16(from);
}

KP_INLINE vec load_x(variant v, position at, size_t row, size_t depth) {
  const char *from =
      at.x + (row * (v.method == KP_WINOGRAD ? WINOGRAD_ROUND * sizeof(float) : at.x_stride));
  if (v.method == KP_BF16_DOT) {
    return depth == 2 ? vec_load_all(from) : (vec)((vec_bits)vec_load_all(from) << 16);
  }
  const float *x = (const float *)from;
  if (v.groups == 1) return vec_load_all(x);
  if (v.width == 1) return load_some(x, depth);
  if (depth >= (size_t)v.groups) return vec_spread(x, v.width);
  float padded[KP_LANES];
  vec_store(padded, vec_load_first(x, depth));
  return vec_spread(padded, v.width);
}

#ifdef KP_HAS_PAIRS
KP_INLINE void multiply_add_twins(variant v, accumulators sums, position at, size_t depth) {
#define SUM(twins, j) sums[(2 * (twins)) + ((j) % 2)][(j) / 2]
#define PANEL(j) ((const float *)(at.w + ((j) / 2 * at.panel_stride)))
  const bool whole = depth == (size_t)v.step;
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
#endif

KP_INLINE void multiply_add(variant v, accumulators sums, position at, size_t depth) {
#ifdef KP_HAS_PAIRS
  if (v.method == KP_TWINS) {
    multiply_add_twins(v, sums, at, depth);
    return;
  }
#endif
  vec w[MAX_VECTORS];
  KP_UNROLL for (int j = 0; j < v.vectors; j++) w[j] = load_w(v, at, j, depth);
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    vec x = load_x(v, at, i, depth);
    KP_UNROLL for (int j = 0; j < v.vectors; j++) {
#ifdef KP_HAS_BF16_DOT
      if (v.method == KP_BF16_DOT && depth == 2) {
        sums[i][j] = vec_dot_bf16(x, w[j], sums[i][j]);
        continue;
      }
#endif
      sums[i][j] = vec_accumulate(x, w[j], sums[i][j]);
    }
  }
}

/* (x0 + w1)(x1 + w0): two values of k for one FMA and two additions, which have their own pipes. */
KP_INLINE void multiply_add_pair(variant v, accumulators sums, position at) {
  position next = advanced(v, at, 1);
  vec w0[MAX_VECTORS], w1[MAX_VECTORS];
  KP_UNROLL for (int j = 0; j < v.vectors; j++) {
    w0[j] = load_w(v, at, j, 1);
    w1[j] = load_w(v, next, j, 1);
  }
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    vec x0 = load_x(v, at, i, 1), x1 = load_x(v, next, i, 1);
    KP_UNROLL for (int j = 0; j < v.vectors; j++) {
      sums[i][j] = vec_accumulate(x0 + w1[j], x1 + w0[j], sums[i][j]);
    }
  }
}

KP_INLINE void whole_step(variant v, accumulators sums, position at) {
  if (v.method == KP_WINOGRAD) {
    multiply_add_pair(v, sums, at);
    multiply_add(v, sums, advanced(v, at, 2), 1);
  } else {
    multiply_add(v, sums, at, v.step);
  }
}
