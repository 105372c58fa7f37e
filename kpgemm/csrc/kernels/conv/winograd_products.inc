/* Winograd's products, one for each point: (tiles, channels) @ (channels, a strip of filters).
 *
 * The filters are transformed a row of points at a time, so that they stay in L1 until they are
 * used. Stored transformed, they would be four times the bytes to fetch from memory. */

enum { STRIP = KP_WINOGRAD_VECTORS * KP_LANES, ROUND = 4 };

enum { CHANNEL_STEP = MOST_POINTS * STRIP };
typedef float transformed_filters[MOST_POINTS][STRIP];

typedef struct {
  const float *inputs, *filters;
  float *sums;
  size_t channels;
  bool starts;
  prefetcher soon;
  uintptr_t ahead; /* runs over the next step's weights */
  size_t ahead_step;
} point_product;

KP_INLINE void product_step(vec sums[][KP_WINOGRAD_VECTORS], const float *inputs,
                            const float *filters, size_t tiles, size_t vectors) {
  vec weights[KP_WINOGRAD_VECTORS];
  KP_UNROLL for (size_t j = 0; j < vectors; j++) weights[j] = vec_load(filters + (j * KP_LANES));
  KP_UNROLL for (size_t i = 0; i < tiles; i++) {
    const vec value = vec_load_all(inputs + (i * KP_WINOGRAD_DEPTH));
    KP_UNROLL for (size_t j = 0; j < vectors; j++) {
      sums[i][j] = vec_accumulate(value, weights[j], sums[i][j]);
    }
  }
}

KP_INLINE void product_tile(point_product *product, size_t tiles, size_t vectors) {
  enum { ROUNDS = KP_WINOGRAD_DEPTH / ROUND };
  vec sums[KP_WINOGRAD_TILES][KP_WINOGRAD_VECTORS];
  KP_UNROLL for (size_t i = 0; i < tiles; i++) {
    KP_UNROLL for (size_t j = 0; j < vectors; j++) sums[i][j] = vec_all(0);
  }
  const float *inputs = product->inputs, *filters = product->filters;
  float *const to = product->sums;
  uintptr_t ahead = product->ahead, own_sums = (uintptr_t)to;
  uintptr_t next_inputs = address_of(inputs, (ptrdiff_t)(tiles * KP_WINOGRAD_DEPTH));
  const size_t ahead_step = product->ahead_step;
  const size_t input_share = tiles * KP_WINOGRAD_DEPTH / ROUNDS, sum_share = tiles * STRIP / ROUNDS;
  for (size_t rounds = product->channels / ROUND; rounds; rounds--) {
    KP_UNROLL for (size_t k = 0; k < ROUND; k++) {
      if (k * LINE_FLOATS < input_share) prefetch_to_l1(next_inputs + (k * 64));
      if (k * LINE_FLOATS < sum_share) prefetch_to_l1(own_sums + (k * 64));
      if (k % 2 == 0) {
        prefetch_to_l2(ahead);
        ahead += ahead_step;
      }
      product_step(sums, inputs + k, filters + (k * CHANNEL_STEP), tiles, vectors);
    }
    inputs += ROUND;
    filters += (size_t)ROUND * CHANNEL_STEP;
    next_inputs += input_share * sizeof(float);
    own_sums += sum_share * sizeof(float);
  }
  for (size_t k = 0; k < product->channels % ROUND; k++) {
    __asm__("" : "+r"(k)); /* not worth unrolling */
    product_step(sums, inputs + k, filters + (k * CHANNEL_STEP), tiles, vectors);
  }
  if (!product->starts) {
    KP_UNROLL for (size_t i = 0; i < tiles; i++) {
      KP_UNROLL for (size_t j = 0; j < vectors; j++) {
        sums[i][j] += vec_load(to + (i * STRIP) + (j * KP_LANES));
      }
    }
  }
  KP_UNROLL for (size_t i = 0; i < tiles; i++) {
    KP_UNROLL for (size_t j = 0; j < vectors; j++) {
      vec_store(to + (i * STRIP) + (j * KP_LANES), sums[i][j]);
    }
  }
  product->ahead = ahead;
  product->inputs += tiles * KP_WINOGRAD_DEPTH;
  product->sums += tiles * STRIP;
}

/* The image's tiles, cut into `count` register tiles of which the first `taller` hold one more. */
typedef struct {
  size_t count, least, taller;
} tile_split;

KP_INLINE void product_tiles(point_product *product, const tile_split *split, size_t vectors) {
  for (size_t index = 0; index < split->count; index++) {
    const size_t tiles = split->least + (index < split->taller);
    prefetch_some(&product->soon);
    KP_UNROLL for (size_t height = 1; height <= KP_WINOGRAD_TILES; height++) {
      if (tiles == height) product_tile(product, height, vectors);
    }
  }
}

/* A narrow strip saves half the work, but has no tile for each width. */
KP_INLINE size_t strip_vectors(size_t filters) {
  return filters <= KP_FILTER_PANEL ? VECTORS_IN_PANEL : KP_WINOGRAD_VECTORS;
}

__attribute__((noinline)) static void multiply_point(point_product *product,
                                                     const tile_split *split, size_t filters) {
  if (strip_vectors(filters) == KP_WINOGRAD_VECTORS) {
    product_tiles(product, split, KP_WINOGRAD_VECTORS);
  } else {
    product_tiles(product, split, VECTORS_IN_PANEL);
  }
}

/* One row of the points of the filters at `w`. `row` is a constant, so only the taps and operations
 * that it needs remain. */
KP_INLINE void filter_points(kp_conv_form form, const float *w, size_t tap_step, size_t row,
                             vec *points) {
  vec taps[MOST_TAPS], halfway[MOST_TAPS];
  KP_UNROLL for (size_t s = 0; s < MOST_TAPS; s++) {
    KP_UNROLL for (size_t r = 0; r < scheme_taps(kp_row_scheme(form)); r++) {
      taps[r] = vec_load(w + (((r * MOST_TAPS) + s) * tap_step));
    }
    transform_taps(kp_row_scheme(form), taps, points);
    halfway[s] = points[row];
  }
  transform_taps(kp_column_scheme(form), halfway, points);
}

KP_INLINE void transform_filter_row(kp_conv_form form, const kp_winograd_step *step, size_t row,
                                    transformed_filters *to) {
  const size_t tap_step = step->strip.tap_step, channels = step->channels;
  for (size_t j = 0; j < strip_vectors(step->filters); j++) {
    const float *w = step->strip.data + strip_offset(step->strip.panel_step, j);
    for (size_t channel = 0; channel < channels; channel++, w += KP_FILTER_PANEL) {
      vec points[MOST_POINTS];
      filter_points(form, w, tap_step, row, points);
      KP_UNROLL for (size_t s = 0; s < kp_scheme_points(kp_column_scheme(form)); s++) {
        vec_store(&to[channel][s][j * KP_LANES], points[s]);
      }
    }
  }
}

KP_INLINE void multiply_strip(kp_conv_form form, const kp_winograd_step *step) {
  const size_t rows = kp_scheme_points(kp_row_scheme(form));
  const size_t columns = kp_scheme_points(kp_column_scheme(form));
  _Alignas(64) transformed_filters filters[KP_WINOGRAD_DEPTH];
  tile_split split = {.count = (step->tiles + KP_WINOGRAD_TILES - 1) / KP_WINOGRAD_TILES};
  split.least = step->tiles / split.count;
  split.taller = step->tiles % split.count;

  /* The next weights are a run of lines for each tap and panel. The points share them out. */
  const size_t taps = scheme_taps(kp_row_scheme(form)) * MOST_TAPS;
  const size_t runs = taps * STRIP / KP_FILTER_PANEL;
  const size_t run_floats = (size_t)KP_WINOGRAD_DEPTH * KP_FILTER_PANEL;
  const size_t shares = rows * columns > runs ? rows * columns / runs : 1;
  const size_t prefetches = shares * split.count * KP_WINOGRAD_DEPTH / 2;
  point_product product = {.channels = step->channels,
                           .starts = step->starts,
                           .soon = start_prefetcher(step->soon, rows * columns * split.count),
                           .ahead_step = run_floats * sizeof(float) / prefetches};

  for (size_t row = 0; row < rows; row++) {
    KP_UNROLL for (size_t constant = 0; constant < rows; constant++) {
      if (row == constant) transform_filter_row(form, step, constant, filters);
    }
    for (size_t column = 0; column < columns; column++) {
      const size_t point = (row * columns) + column, run = point / shares % runs;
      product.ahead =
          address_of(step->next_weights, (ptrdiff_t)((run % taps * step->strip.tap_step) +
                                                     (run / taps * step->strip.panel_step) +
                                                     (point % shares * run_floats / shares)));
      product.inputs = step->inputs + (point * step->input_point_step);
      product.sums = step->sums + (point * step->sum_point_step);
      product.filters = filters[0][column];
      multiply_point(&product, &split, step->filters);
    }
  }
}
