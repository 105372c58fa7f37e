/* The loop over k and the way out to y, included once for each family that shares them.
 *
 * KP_FAMILY is the prefix of the functions that the family gives:
 *   max_rows, max_vectors   the tile's size
 *   step_depth, unroll      the values of k in a step, and the steps in a round of the loop
 *   advanced                the position further along k
 *   step                    the multiply-adds of a step, or of a shorter last one
 * and of those that it gets: `run` and `shape`. KP_CORRECT, if defined, turns sums into products.
 * KP_KEEPS_WIDENED gives its steps the place for widened weights.
 */

#define OWN(name) KP_JOIN(KP_FAMILY, _##name)

KP_INLINE void OWN(accumulate)(variant v, const kp_tile *tile, size_t panel, size_t spacing,
                               accumulators sums) {
  /* Two pipes keep eight FMAs in flight, so a small tile deals its steps to several sets. */
  const bool is_in_order = v.width == 16 && v.rows >= KP_IN_ORDER_ROWS;
  /* A step of one value of k takes few registers of its own, which leaves room for twelve sums. */
  const int used = v.rows * v.vectors, most_doubled = OWN(step_depth)(v) == 1 ? 6 : 5;
  const int sets = used <= 2 ? 4 : (used <= most_doubled && !is_in_order ? 2 : 1);
  accumulators set[UNROLL];
  KP_UNROLL for (int s = 0; s < sets; s++) {
    KP_UNROLL for (int i = 0; i < v.rows; i++) {
      KP_UNROLL for (int j = 0; j < v.vectors; j++) set[s][i][j] = vec_all(0);
    }
  }

  const size_t step = OWN(step_depth)(v), unroll = OWN(unroll)();
  const int round_bytes = (int)(unroll * step) * v.width * v.w_size;
  const char *w = (const char *)tile->w + (panel * tile->panel_stride);
  position at = {.x = tile->x,
                 .w = w,
                 .x_stride = tile->x_stride,
                 .panel_stride = spacing * tile->panel_stride};
#ifdef KP_KEEPS_WIDENED
  at.widened = tile->widened + (panel * tile->depth * v.width);
  at.widened_stride = spacing * tile->depth * v.width;
#endif
  size_t rounds = tile->depth / (unroll * step), rest = tile->depth % (unroll * step);
  cursor next = start_cursor(tile, w, tile->reads_apart ? 1 : v.panels, rounds, round_bytes);
  for (; rounds; rounds--) {
    prefetch_round(&next, rounds, v.panels, at.panel_stride, round_bytes);
    KP_UNROLL for (size_t u = 0; u < unroll; u++) {
      OWN(step)(v, set[u % sets], OWN(advanced)(v, at, u * step), step);
    }
    at = OWN(advanced)(v, at, unroll * step);
    /* Or the compiler would keep an offset for each row and step, more than it has registers. */
    __asm__("" : "+r"(at.x), "+r"(at.w), "+r"(at.x_stride), "+r"(at.panel_stride));
  }
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    KP_UNROLL for (int j = 0; j < v.vectors; j++) {
      sums[i][j] = set[0][i][j];
      KP_UNROLL for (int s = 1; s < sets; s++) sums[i][j] += set[s][i][j];
    }
  }

  size_t done = 0;
  for (; done + step <= rest; done += step) {
    __asm__("" : "+r"(done)); /* not worth unrolling */
    OWN(step)(v, sums, OWN(advanced)(v, at, done), step);
  }
  if (step > 1 && done < rest) OWN(step)(v, sums, OWN(advanced)(v, at, done), rest % step);
}

/* Writes `panels` neighbouring panels, whose sums start at vector `from` of each row. */
KP_INLINE void OWN(write)(variant v, const kp_tile *tile, accumulators sums, size_t from,
                          size_t panels, size_t column) {
  const size_t merged = (size_t)v.groups < panels ? (size_t)v.groups : panels;
  const size_t each = v.groups > 1 ? merged * v.width : KP_LANES;
  const output_shape shape = {v.rows, panels * v.per_panel / merged, each, each, NULL};
  vec results[MAX_TILE_ROWS * MAX_VECTORS];
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    KP_UNROLL for (size_t j = 0; j < shape.across; j++) {
      results[(i * shape.across) + j] =
          vec_add_groups(&sums[i][from + (j * merged)], (int)merged, v.width);
    }
  }
#ifdef KP_CORRECT
  KP_CORRECT(tile, shape, column, results);
#endif
  if (v.width == KP_LANES && v.panels == 1 && tile->padding) {
    const size_t written = (KP_LANES - tile->padding) % KP_LANES; /* so that it is never all */
    finish(tile->output, (output_shape){v.rows, 1, each, written, NULL}, results);
    return;
  }
  finish(kp_output_at(tile->output, column, column), shape, results);
}

/* Takes every `spacing`-th panel from `panel` on. */
KP_INLINE void OWN(run_panels)(variant v, const kp_tile *tile, size_t panel, size_t spacing) {
  accumulators sums;
  for (size_t i = 0; tile->prefetch.outputs && i < (size_t)v.rows; i++) {
    prefetch_output(tile, i, panel * v.width, (size_t)v.panels * v.width);
  }
  OWN(accumulate)(v, tile, panel, spacing, sums);
  if (v.groups > 1 && v.panels > 1 && spacing == 1) { /* neighbours share their additions */
    OWN(write)(v, tile, sums, 0, v.panels, panel * v.width);
    return;
  }
  KP_UNROLL for (size_t part = 0; part < (size_t)v.panels; part++) {
    OWN(write)(v, tile, sums, part * v.per_panel, 1, (panel + (part * spacing)) * v.width);
  }
}

/* The panels that a tile takes at once, where there are that many. */
KP_INLINE int OWN(panels_at_once)(kp_dtype dtype, int width, int rows) {
  const bool comes_in_runs = width == 16 || (width == 4 && dtype == KP_FLOAT32);
  const int vectors = OWN(max_vectors)(rows), each = variant_of(dtype, width, rows, 1).per_panel;
  return comes_in_runs && vectors > each ? vectors / each : 1;
}

KP_INLINE void OWN(run_rows)(const kp_tile *tile, kp_dtype dtype, int width, int rows) {
  const variant wide = variant_of(dtype, width, rows, OWN(panels_at_once)(dtype, width, rows));
  const size_t runs = wide.panels > 1 ? tile->panels / wide.panels : 0;
  for (size_t run = 0; run < runs; run++) {
    OWN(run_panels)(wide, tile, tile->reads_apart ? run : run * wide.panels,
                    tile->reads_apart ? runs : 1);
  }
  size_t panel = runs * wide.panels;
  /* One vector for each row cannot keep the FMAs busy, so the panels left over go together too. */
  const bool takes_fewer = wide.groups == 1 && wide.panels == MAX_VECTORS && rows > 1;
  if (takes_fewer && tile->panels - panel == 3) {
    OWN(run_panels)(variant_of(dtype, width, rows, 3), tile, panel, 1);
  } else if (takes_fewer && tile->panels - panel == 2) {
    OWN(run_panels)(variant_of(dtype, width, rows, 2), tile, panel, 1);
  } else {
    for (; panel < tile->panels; panel++) {
      OWN(run_panels)(variant_of(dtype, width, rows, 1), tile, panel, 1);
    }
  }
}

KP_INLINE void OWN(run)(const kp_tile *tile, kp_dtype dtype, int width) {
  _Static_assert(MAX_TILE_ROWS == 12, "one line for each row count");
  const int rows = (int)tile->rows, most = OWN(max_rows)(variant_of(dtype, width, 1, 1));
  if (rows == 1) OWN(run_rows)(tile, dtype, width, 1);
  if (rows == 2) OWN(run_rows)(tile, dtype, width, 2);
  if (most >= 3 && rows == 3) OWN(run_rows)(tile, dtype, width, 3);
  if (most >= 4 && rows == 4) OWN(run_rows)(tile, dtype, width, 4);
  if (most >= 5 && rows == 5) OWN(run_rows)(tile, dtype, width, 5);
  if (most >= 6 && rows == 6) OWN(run_rows)(tile, dtype, width, 6);
  if (most >= 7 && rows == 7) OWN(run_rows)(tile, dtype, width, 7);
  if (most >= 8 && rows == 8) OWN(run_rows)(tile, dtype, width, 8);
  if (most >= 9 && rows == 9) OWN(run_rows)(tile, dtype, width, 9);
  if (most >= 10 && rows == 10) OWN(run_rows)(tile, dtype, width, 10);
  if (most >= 11 && rows == 11) OWN(run_rows)(tile, dtype, width, 11);
  if (most >= 12 && rows == 12) OWN(run_rows)(tile, dtype, width, 12);
}

KP_INLINE kp_tile_shape OWN(shape)(kp_dtype dtype, int width, size_t rows) {
  return (kp_tile_shape){1, 0, OWN(max_rows)(variant_of(dtype, width, 1, 1)),
                         (size_t)width * OWN(panels_at_once)(dtype, width, (int)rows)};
}

#undef OWN
#undef KP_FAMILY
#undef KP_CORRECT
#undef KP_KEEPS_WIDENED
