/* The direct form. A tile holds a few pixels' sums for a strip of filters. Each pixel has its own
 * pointer, so a tile may run on into the next row or image. */

enum { MOST_DIRECT_PIXELS = 8, MOST_DIRECT_VECTORS = 4 };

KP_INLINE size_t direct_pixels(size_t vectors) {
  const size_t pixels = KP_DIRECT_SUMS / vectors;
  return pixels < MOST_DIRECT_PIXELS ? pixels : MOST_DIRECT_PIXELS;
}

/* Where a tile's loop stands. It prefetches the panel that lies `ahead` floats past `w`. */
typedef struct {
  const float *x[MOST_DIRECT_PIXELS], *w;
  size_t panel_step;
  ptrdiff_t ahead;
} direct_position;

KP_INLINE void add_weight(vec sums[][MOST_DIRECT_VECTORS], direct_position *at, size_t offset,
                          size_t k, size_t pixels, size_t vectors) {
  const float *w = at->w + (k * KP_FILTER_PANEL);
  vec weights[MOST_DIRECT_VECTORS];
  KP_UNROLL for (size_t j = 0; j < vectors; j++) {
    weights[j] = vec_load(w + strip_offset(at->panel_step, j));
  }
  prefetch_to_l2(address_of(w, at->ahead));
  KP_UNROLL for (size_t i = 0; i < pixels; i++) {
    const vec value = vec_load_all(at->x[i] + offset + k);
    KP_UNROLL for (size_t j = 0; j < vectors; j++) {
      sums[i][j] = vec_accumulate(value, weights[j], sums[i][j]);
    }
  }
}

/* Takes `together` weights for each offset that it looks up. */
KP_INLINE void add_run(vec sums[][MOST_DIRECT_VECTORS], direct_position *at, const size_t *window,
                       size_t depth, size_t together, size_t pixels, size_t vectors) {
  const size_t *end = window + depth;
  do {
    const size_t offset = *window;
    KP_UNROLL for (size_t k = 0; k < together; k++)
        add_weight(sums, at, offset, k, pixels, vectors);
    window += together;
    at->w += together * KP_FILTER_PANEL;
  } while (window != end);
}

/* Pixels past the `real` ones repeat the first, and are not stored. */
KP_INLINE void direct_tile(const kp_direct_step *step, const kp_pixel_offsets *offsets,
                           ptrdiff_t ahead, size_t real, size_t pixels, size_t vectors) {
  vec sums[MOST_DIRECT_PIXELS][MOST_DIRECT_VECTORS];
  direct_position at = {.panel_step = step->strip.panel_step, .ahead = ahead};
  KP_UNROLL for (size_t i = 0; i < pixels; i++) {
    const kp_pixel_offsets pixel = offsets[i < real ? i : 0];
    at.x[i] = step->x + pixel.x;
    KP_UNROLL for (size_t j = 0; j < vectors; j++) {
      sums[i][j] = vec_all(0);
      if (j % VECTORS_IN_PANEL == 0) {
        prefetch_to_l2(address_of(step->output.y, (ptrdiff_t)(pixel.y + (j * KP_LANES))));
      }
    }
  }
  for (size_t run = 0; run < step->runs; run++) {
    const size_t *window = step->window + (run * step->depth);
    at.w = step->strip.data + (run * step->strip.tap_step);
    if (step->in_fours) {
      add_run(sums, &at, window, step->depth, 4, pixels, vectors);
    } else {
      add_run(sums, &at, window, step->depth, 1, pixels, vectors);
    }
  }
  KP_UNROLL for (size_t j = 0; j < vectors; j++) {
    const size_t count = j + 1 < vectors ? KP_LANES : step->filters - (j * KP_LANES);
    const vector_output to = output_from(&step->output, j * KP_LANES, count);
    KP_UNROLL for (size_t i = 0; i < pixels; i++) {
      if (i < real) store_output(to, offsets[i].y, sums[i][j]);
    }
  }
}

/* A function for each shape, since compilers allocate registers badly among many loops. */
#define TILE_FUNCTION(name, vectors, shorter)                                                    \
  static void name(const kp_direct_step *step, const kp_pixel_offsets *offsets, ptrdiff_t ahead, \
                   size_t real) {                                                                \
    if ((vectors) <= KP_DIRECT_VECTORS) {                                                        \
      direct_tile(step, offsets, ahead, real, direct_pixels(vectors) - (shorter), vectors);      \
    }                                                                                            \
  }
TILE_FUNCTION(tall_1, 1, 0)
TILE_FUNCTION(short_1, 1, 1)
TILE_FUNCTION(tall_2, 2, 0)
TILE_FUNCTION(short_2, 2, 1)
TILE_FUNCTION(tall_3, 3, 0)
TILE_FUNCTION(short_3, 3, 1)
TILE_FUNCTION(tall_4, 4, 0)
TILE_FUNCTION(short_4, 4, 1)

/* Cuts the pixels into tiles of nearly equal height. The first tiles each prefetch a panel. */
static void direct(const kp_direct_step *step) {
  static __typeof__(tall_1) *const functions[][2] = {
      {short_1, tall_1}, {short_2, tall_2}, {short_3, tall_3}, {short_4, tall_4}};
  const size_t vectors = (step->filters + KP_LANES - 1) / KP_LANES;
  const size_t most = direct_pixels(vectors), tiles = (step->pixels + most - 1) / most;
  const size_t least = step->pixels / tiles, taller = step->pixels % tiles;
  const kp_pixel_offsets *offsets = step->offsets;
  for (size_t tile = 0; tile < tiles; tile++) {
    const size_t pixels = least + (tile < taller);
    const ptrdiff_t ahead = tile * VECTORS_IN_PANEL < KP_DIRECT_VECTORS
                                ? step->next_strip + (ptrdiff_t)(tile * step->strip.panel_step)
                                : 0;
    functions[vectors - 1][pixels == most](step, offsets, ahead, pixels);
    offsets += pixels;
  }
}
