/* The direct form. A tile holds a few pixels' sums for a strip of filters. Each pixel has its own
 * pointer, so a tile may run on into the next row or image. */

enum { MOST_DIRECT_PIXELS = 8, MOST_DIRECT_VECTORS = 4 };

KP_INLINE size_t direct_pixels(size_t vectors) {
  const size_t pixels = KP_DIRECT_SUMS / vectors;
  return pixels < MOST_DIRECT_PIXELS ? pixels : MOST_DIRECT_PIXELS;
}

/* Where a tile's loop stands. */
typedef struct {
  const float *x[MOST_DIRECT_PIXELS], *w;
  size_t panel_step;
  prefetcher soon;
} direct_position;

KP_INLINE void add_weight(vec *sums, direct_position *at, size_t offset, size_t k, size_t pixels,
                          size_t vectors) {
  const float *w = at->w + (k * KP_FILTER_PANEL);
  vec weights[MOST_DIRECT_VECTORS];
  KP_UNROLL for (size_t j = 0; j < vectors; j++) {
    weights[j] = vec_load(w + strip_offset(at->panel_step, j));
  }
  KP_UNROLL for (size_t i = 0; i < pixels; i++) {
    const vec value = vec_load_all(at->x[i] + offset);
    KP_UNROLL for (size_t j = 0; j < vectors; j++) {
      sums[(i * vectors) + j] = vec_accumulate(value, weights[j], sums[(i * vectors) + j]);
    }
  }
}

/* Eights share one offset. Anything else is taken in threes, for images of three colours. */
KP_INLINE size_t round_weights(bool in_eights) { return in_eights ? 8 : 3; }

KP_INLINE void add_run(vec *sums, direct_position *at, const size_t *window, size_t depth,
                       bool in_eights, size_t pixels, size_t vectors) {
  const size_t round = round_weights(in_eights), *const end = window + depth;
  for (const size_t *last = end - (depth % round); window != last; window += round) {
    prefetch_some(&at->soon);
    const size_t first = *window;
    KP_UNROLL for (size_t k = 0; k < round; k++) {
      add_weight(sums, at, in_eights ? first + k : window[k], k, pixels, vectors);
    }
    at->w += round * KP_FILTER_PANEL;
  }
  for (; !in_eights && window != end; window++, at->w += KP_FILTER_PANEL) {
    add_weight(sums, at, *window, 0, pixels, vectors);
  }
}

KP_INLINE void direct_tile(const kp_direct_step *step, const kp_pixel_offsets *offsets,
                           prefetcher *soon, size_t pixels, size_t vectors) {
  const size_t last_count = step->filters - ((vectors - 1) * KP_LANES);
  vec sums[MOST_DIRECT_PIXELS * MOST_DIRECT_VECTORS];
  const float *bias = step->output.bias;
  direct_position at = {.panel_step = step->strip.panel_step, .soon = *soon};
  KP_UNROLL for (size_t i = 0; i < pixels; i++) at.x[i] = step->x + offsets[i].x;
  KP_UNROLL for (size_t j = 0; j < vectors; j++) {
    const size_t count = j + 1 < vectors ? KP_LANES : last_count;
    const vec start = bias ? vec_load_some(bias + (j * KP_LANES), count) : vec_all(0);
    KP_UNROLL for (size_t i = 0; i < pixels; i++) sums[(i * vectors) + j] = start;
  }
  for (size_t run = 0; run < step->runs; run++) {
    const size_t *window = step->window + (run * step->depth);
    at.w = step->strip.data + (run * step->strip.tap_step);
    if (step->in_eights) {
      add_run(sums, &at, window, step->depth, true, pixels, vectors);
    } else {
      add_run(sums, &at, window, step->depth, false, pixels, vectors);
    }
  }
  soon->next = at.soon.next;
  kp_output to = step->output;
  to.bias = NULL; /* the sums began with it */
  size_t places[MOST_DIRECT_PIXELS];
  KP_UNROLL for (size_t i = 0; i < pixels; i++) places[i] = offsets[i].y;
  if (last_count >= KP_LANES) {
    finish(to, (output_shape){pixels, vectors, KP_LANES, KP_LANES, places}, sums);
  } else {
    /* Or the compiler would work out both branches' addresses first, and run out of registers. */
    KP_UNROLL for (size_t i = 0; i < pixels; i++) __asm__ volatile("" : "+r"(places[i]));
    finish(to, (output_shape){pixels, vectors, KP_LANES, last_count, places}, sums);
  }
}

/* A function for each shape, since compilers allocate registers badly among many loops. */
#define TILE_FUNCTION(name, vectors, shorter)                                        \
  static void name(const kp_direct_step *step, const kp_pixel_offsets *offsets,      \
                   prefetcher *soon) {                                               \
    if ((vectors) <= KP_DIRECT_VECTORS) {                                            \
      direct_tile(step, offsets, soon, direct_pixels(vectors) - (shorter), vectors); \
    }                                                                                \
  }
TILE_FUNCTION(tall_1, 1, 0)
TILE_FUNCTION(short_1, 1, 1)
TILE_FUNCTION(tall_2, 2, 0)
TILE_FUNCTION(short_2, 2, 1)
TILE_FUNCTION(tall_3, 3, 0)
TILE_FUNCTION(short_3, 3, 1)
TILE_FUNCTION(tall_4, 4, 0)
TILE_FUNCTION(short_4, 4, 1)

/* Cuts the pixels into tiles of nearly equal height. */
static void direct(const kp_direct_step *step) {
  static __typeof__(tall_1) *const functions[][2] = {
      {short_1, tall_1}, {short_2, tall_2}, {short_3, tall_3}, {short_4, tall_4}};
  const size_t vectors = (step->filters + KP_LANES - 1) / KP_LANES;
  const size_t most = direct_pixels(vectors), tiles = (step->pixels + most - 1) / most;
  const size_t least = step->pixels / tiles, taller = step->pixels % tiles;
  const kp_pixel_offsets *offsets = step->offsets;
  const size_t rounds = tiles * step->runs * (step->depth / round_weights(step->in_eights));
  prefetcher soon = start_prefetcher(step->soon, rounds);
  for (size_t tile = 0; tile < tiles; tile++) {
    const size_t pixels = least + (tile < taller);
    kp_pixel_offsets padded[MOST_DIRECT_PIXELS]; /* too few pixels are filled up with the first */
    const bool is_padded = pixels + 1 < most;
    for (size_t i = 0; is_padded && i < most; i++) padded[i] = offsets[i < pixels ? i : 0];
    functions[vectors - 1][pixels == most](step, is_padded ? padded : offsets, &soon);
    offsets += pixels;
  }
}
