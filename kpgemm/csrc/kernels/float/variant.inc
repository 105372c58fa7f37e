/* What the families that share tile.inc have in common: a tile's shape, and its loads of weights.
 *
 * A vector of weights is always a plain load from the panel. Where the panel is narrower than a
 * vector, that load holds several values of k, and the lane groups are added once, at the end. */

enum { MAX_TILE_ROWS = 12, MAX_VECTORS = 4, UNROLL = 4 };

/* Constant wherever it is used. */
typedef struct {
  kp_dtype dtype; /* of the weights */
  int w_size;     /* their bytes */
  int width, rows, panels;
  int vectors;   /* in one row of accumulators */
  int per_panel; /* vectors across one panel */
  int groups;    /* values of k in one vector of weights */
} variant;

KP_INLINE variant variant_of(kp_dtype dtype, int width, int rows, int panels) {
  const int per_panel = width > KP_LANES ? width / KP_LANES : 1;
  return (variant){.dtype = dtype,
                   .w_size = dtype == KP_FLOAT32 ? 4 : 2,
                   .width = width,
                   .rows = rows,
                   .panels = panels,
                   .vectors = panels * per_panel,
                   .per_panel = per_panel,
                   .groups = width < KP_LANES ? KP_LANES / width : 1};
}

typedef vec accumulators[MAX_TILE_ROWS][MAX_VECTORS];

typedef struct {
  const char *x, *w;
  size_t x_stride, panel_stride;
  bool is_odd_step; /* for a family whose vectors of x hold two steps */
  float *widened;   /* for a family that keeps the weights that it has widened */
  size_t widened_stride;
} position;

/* Moves on by `depth` values of k, which take `x_bytes` of x. */
KP_INLINE position moved(variant v, position at, size_t depth, size_t x_bytes) {
  at.x += x_bytes;
  at.w += depth * v.width * v.w_size;
  return at;
}

KP_INLINE const char *weights_at(variant v, position at, size_t j) {
  return at.w + (j / v.per_panel * at.panel_stride) + (j % v.per_panel * KP_LANES * v.w_size);
}

/* Vector j of the tile's weights, for `depth` values of k. Only a last step is short. */
KP_INLINE vec load_w(variant v, position at, size_t j, size_t depth) {
  const char *from = weights_at(v, at, j);
  const bool whole = depth >= (size_t)v.groups;
  if (v.dtype == KP_FLOAT32) {
    return whole ? vec_load(from) : vec_load_first((const float *)from, depth * v.width);
  }
  uint16_t padded[KP_LANES] = {0};
  if (!whole) from = memcpy(padded, from, depth * v.width * sizeof *padded);
  return v.dtype == KP_FLOAT16 ? vec_load_f16(from) : vec_load_bf16(from);
}

/* The most vectors that a row of accumulators has in a tile of this height. */
KP_INLINE int usual_vectors(int rows) { return rows <= KP_MAX_WIDE_ROWS ? MAX_VECTORS : 2; }
