/* Winograd's products, one for each point: (tiles, channels) @ (channels, a strip of filters).
 *
 * The filters are transformed a row of points at a time, and used while they are close. Stored
 * transformed, they would be four times the bytes to fetch from memory. */

enum { STRIP = KP_WINOGRAD_PANELS * KP_FILTER_PANEL, MOST_VECTORS = STRIP / KP_LANES, ROUND = 4 };

/* The image's tiles, cut into `count` register tiles of which the first `taller` hold one more. */
typedef struct {
  size_t count, least, taller;
} tile_split;

/* Two addresses that run over the next step's weights. */
typedef struct {
  uintptr_t at;
  size_t step, twin; /* in bytes */
} weight_cursor;

/* The filters are (channel, point in the row, filter). */
typedef struct {
  const float *inputs, *filters;
  float *sums;
  size_t channels;
  bool starts;
  tile_split split;
  prefetcher soon;
  weight_cursor ahead;
} point_product;

/* The sums leave a register for each vector of weights, and one for the broadcast. */
KP_INLINE size_t most_tiles(size_t vectors) {
  const size_t fitting = (KP_REGISTERS - vectors - 1) / vectors;
  return fitting < KP_WINOGRAD_TILES ? fitting : KP_WINOGRAD_TILES;
}

KP_INLINE void product_step(vec sums[][MOST_VECTORS], const float *inputs, const float *filters,
                            size_t channel, size_t tiles, size_t vectors) {
  vec weights[MOST_VECTORS];
  KP_UNROLL for (size_t j = 0; j < vectors; j++) {
    weights[j] = vec_load(filters + (((channel * MOST_POINTS * vectors) + j) * KP_LANES));
  }
  KP_UNROLL for (size_t i = 0; i < tiles; i++) {
    const vec value = vec_load_all(inputs + (i * KP_WINOGRAD_DEPTH) + channel);
    KP_UNROLL for (size_t j = 0; j < vectors; j++) {
      sums[i][j] = vec_accumulate(value, weights[j], sums[i][j]);
    }
  }
}

/* Fetches one round's share of so many floats into L1, and moves on. */
KP_INLINE void prefetch_share(uintptr_t *at, size_t floats) {
  const size_t bytes = floats * sizeof(float) / (KP_WINOGRAD_DEPTH / ROUND);
  KP_UNROLL for (size_t line = 0; line < bytes; line += KP_CACHE_LINE) prefetch_to_l1(*at + line);
  *at += bytes;
}

KP_INLINE void add_to_sums(float *to, vec sums[][MOST_VECTORS], bool starts, size_t tiles,
                           size_t vectors) {
  KP_UNROLL for (size_t n = 0; n < tiles * vectors; n++) {
    if (starts) break;
    sums[n / vectors][n % vectors] += vec_load(to + (n * KP_LANES));
  }
  KP_UNROLL for (size_t n = 0; n < tiles * vectors; n++) {
    vec_store(to + (n * KP_LANES), sums[n / vectors][n % vectors]);
  }
}

KP_INLINE void product_tile(point_product *product, size_t tiles, size_t vectors) {
  const size_t input_floats = tiles * KP_WINOGRAD_DEPTH, sum_floats = tiles * vectors * KP_LANES;
  vec sums[KP_WINOGRAD_TILES][MOST_VECTORS];
  KP_UNROLL for (size_t n = 0; n < tiles * vectors; n++) sums[n / vectors][n % vectors] =
      vec_all(0);
  const float *inputs = product->inputs, *filters = product->filters;
  weight_cursor ahead = product->ahead;
  uintptr_t own_sums = (uintptr_t)product->sums;
  uintptr_t next_inputs = address_of(inputs, input_floats);
  for (size_t rounds = product->channels / ROUND; rounds; rounds--) {
    KP_UNROLL for (size_t k = 0; k < ROUND; k++) {
      if (k == 0) prefetch_share(&next_inputs, input_floats);
      if (k == 1) prefetch_to_l2(ahead.at);
      if (k == 2) prefetch_share(&own_sums, sum_floats);
      if (k == 3) prefetch_to_l2(ahead.at + ahead.twin);
      product_step(sums, inputs, filters, k, tiles, vectors);
    }
    inputs += ROUND;
    filters += (size_t)ROUND * MOST_POINTS * vectors * KP_LANES;
    ahead.at += ahead.step;
  }
  for (size_t k = 0; k < product->channels % ROUND; k++) {
    __asm__("" : "+r"(k)); /* not worth unrolling */
    product_step(sums, inputs, filters, k, tiles, vectors);
  }
  add_to_sums(product->sums, sums, product->starts, tiles, vectors);
  product->ahead.at = ahead.at;
  product->inputs += input_floats;
  product->sums += sum_floats;
}

KP_INLINE void product_tiles(point_product *product, size_t panels) {
  if (panels > KP_WINOGRAD_PANELS) return;
  const size_t vectors = panels * VECTORS_IN_PANEL;
  for (size_t index = 0; index < product->split.count; index++) {
    const size_t tiles = product->split.least + (index < product->split.taller);
    prefetch_some(&product->soon);
    KP_UNROLL for (size_t height = 1; height <= most_tiles(vectors); height++) {
      if (tiles == height) product_tile(product, height, vectors);
    }
  }
}

static void one_panel(point_product *product) { product_tiles(product, 1); }
static void two_panels(point_product *product) { product_tiles(product, 2); }
static void three_panels(point_product *product) { product_tiles(product, 3); }
static void four_panels(point_product *product) { product_tiles(product, 4); }

/* `row` is a constant, so only the taps and operations that it needs remain. */
KP_INLINE void transform_filter_row(kp_conv_form form, const kp_winograd_step *step, size_t row,
                                    size_t vectors, float *filters) {
  const kp_scheme down = kp_row_scheme(form), across = kp_column_scheme(form);
  const size_t tap_step = step->strip.tap_step, channels = step->channels;
  for (size_t j = 0; j < vectors; j++) {
    const float *w = step->strip.data + strip_offset(step->strip.panel_step, j);
    float *to = filters + (j * KP_LANES);
    for (size_t channel = 0; channel < channels; channel++, w += KP_FILTER_PANEL) {
      vec taps[MOST_TAPS], halfway[MOST_TAPS], points[MOST_POINTS];
      KP_UNROLL for (size_t s = 0; s < MOST_TAPS; s++) {
        KP_UNROLL for (size_t r = 0; r < scheme_taps(down); r++) {
          taps[r] = vec_load(w + (((r * MOST_TAPS) + s) * tap_step));
        }
        transform_taps(down, taps, points);
        halfway[s] = points[row];
      }
      transform_taps(across, halfway, points);
      KP_UNROLL for (size_t s = 0; s < kp_scheme_points(across); s++) {
        vec_store(to + (s * vectors * KP_LANES), points[s]);
      }
      to += MOST_POINTS * vectors * KP_LANES;
    }
  }
}

/* The next weights are a run of lines for each tap and panel, and the points share them out. The
 * twin takes the second half of the panels, or of a lone panel every other line. */
KP_INLINE weight_cursor cursor_of_point(kp_conv_form form, const kp_winograd_step *step,
                                        size_t point, size_t register_tiles) {
  const size_t half = KP_WINOGRAD_PANELS / 2, taps = scheme_taps(kp_row_scheme(form)) * MOST_TAPS;
  const size_t runs = taps * (half ? half : 1), points = kp_form_points(form);
  const size_t shares = points > runs ? points / runs : 1, run = point / shares % runs;
  const size_t share_floats = (size_t)KP_WINOGRAD_DEPTH * KP_FILTER_PANEL / shares;
  const size_t start = (run % taps * step->strip.tap_step) + (run / taps * step->strip.panel_step) +
                       (point % shares * share_floats);
  const size_t pace = share_floats * sizeof(float) / (register_tiles * KP_WINOGRAD_DEPTH / ROUND);
  return (weight_cursor){address_of(step->next_weights, start), pace,
                         half ? half * step->strip.panel_step * sizeof(float) : pace / 2};
}

KP_INLINE void multiply_strip(kp_conv_form form, const kp_winograd_step *step) {
  static __typeof__(one_panel) *const multiply_point[] = {one_panel, two_panels, three_panels,
                                                          four_panels};
  const size_t rows = kp_scheme_points(kp_row_scheme(form));
  const size_t columns = kp_scheme_points(kp_column_scheme(form));
  const size_t panels = kp_ceil_div(step->filters, KP_FILTER_PANEL);
  const size_t vectors = panels * VECTORS_IN_PANEL;
  const size_t count = kp_ceil_div(step->tiles, most_tiles(vectors));
  point_product product = {.channels = step->channels,
                           .starts = step->starts,
                           .split = {count, step->tiles / count, step->tiles % count},
                           .soon = start_prefetcher(step->soon, rows * columns * count)};
  _Alignas(KP_CACHE_LINE) float filters[KP_WINOGRAD_DEPTH * MOST_POINTS * STRIP];
  for (size_t row = 0; row < rows; row++) {
    KP_UNROLL for (size_t constant = 0; constant < rows; constant++) {
      if (row == constant) transform_filter_row(form, step, constant, vectors, filters);
    }
    for (size_t column = 0; column < columns; column++) {
      const size_t point = (row * columns) + column;
      product.ahead = cursor_of_point(form, step, point, count);
      product.inputs = step->inputs + (point * step->input_point_step);
      product.sums = step->sums + (point * step->sum_point_step);
      product.filters = filters + (column * vectors * KP_LANES);
      multiply_point[panels - 1](&product);
    }
  }
}
