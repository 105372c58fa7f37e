/* The tile body: the loop over k, the way out to y, and a function for each type and width. */

KP_INLINE void accumulate(variant v, const kp_tile *tile, const char *w, size_t spacing,
                          accumulators sums) {
  /* Two pipes keep eight FMAs in flight, so a small tile deals its steps to several sets. */
  const int used = v.rows * v.vectors, sets = used <= 2 ? 4 : (used <= 5 ? 2 : 1);
  accumulators set[UNROLL];
  KP_UNROLL for (int s = 0; s < sets; s++) {
    KP_UNROLL for (int i = 0; i < v.rows; i++) {
      KP_UNROLL for (int j = 0; j < v.vectors; j++) set[s][i][j] = vec_all(0);
    }
  }

  const size_t step = v.step, unroll = v.method == KP_WINOGRAD ? WINOGRAD_ROUND / 3 : UNROLL;
  const int round_bytes = (int)(unroll * step) * v.width * v.w_size;
  position at = {tile->x, w, tile->x_stride, spacing * tile->panel_stride};
  size_t rounds = tile->depth / (unroll * step), rest = tile->depth % (unroll * step);
  cursor next = start_cursor(tile, w, tile->reads_apart ? 1 : v.panels, rounds, round_bytes);
  for (; rounds; rounds--) {
    prefetch_round(&next, rounds, v.panels, at.panel_stride, round_bytes);
    KP_UNROLL for (size_t u = 0; u < unroll; u++) {
      whole_step(v, set[u % sets], advanced(v, at, u * step));
    }
    at = advanced(v, at, unroll * step);
    if (v.method == KP_WINOGRAD) at.x += (size_t)(v.rows - 1) * WINOGRAD_ROUND * sizeof(float);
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
    whole_step(v, sums, advanced(v, at, done));
  }
  if (v.groups > 1 && done < rest) multiply_add(v, sums, advanced(v, at, done), rest - done);
  for (; v.groups == 1 && done < rest; done++) multiply_add(v, sums, advanced(v, at, done), 1);
}

/* Writes `panels` neighbouring panels, whose sums start at vector `from` of each row. */
KP_INLINE void finish(variant v, const kp_tile *tile, accumulators sums, size_t from, size_t panels,
                      size_t column) {
  const size_t merged = (size_t)v.groups < panels ? (size_t)v.groups : panels;
  const output_shape shape = {v.rows, panels * v.per_panel / merged,
                              v.groups > 1 ? merged * v.width : KP_LANES, 0};
  vec results[MAX_TILE_ROWS * MAX_VECTORS];
  KP_UNROLL for (int i = 0; i < v.rows; i++) {
    KP_UNROLL for (size_t j = 0; j < shape.across; j++) {
      vec sum = vec_add_groups(&sums[i][from + (j * merged)], (int)merged, v.width);
      if (v.method == KP_WINOGRAD) {
        vec terms = vec_fma(vec_load(tile->column_terms + column + (j * KP_LANES)),
                            vec_all(tile->column_share), vec_all(tile->row_terms[i].term));
        sum = (sum - terms) * tile->row_terms[i].unscale;
      }
      vec *result = &results[(i * shape.across) + j];
      *result = sum;
      if (v.method == KP_TWINS && i % 2) vec_exchange(result - shape.across, result, 1);
    }
  }
  write_output(output_at(tile, column), shape, results);
}

/* Takes every `spacing`-th panel from `panel` on. */
KP_INLINE void run_panels(variant v, const kp_tile *tile, size_t panel, size_t spacing) {
  accumulators sums;
  for (size_t i = 0; tile->prefetch.outputs && i < (size_t)v.rows; i++) {
    prefetch_output(tile, i, panel * v.width, (size_t)v.panels * v.width);
  }
  accumulate(v, tile, (const char *)tile->w + (panel * tile->panel_stride), spacing, sums);
  if (v.groups > 1 && v.panels > 1 && spacing == 1) { /* neighbours share their additions */
    finish(v, tile, sums, 0, v.panels, panel * v.width);
    return;
  }
  KP_UNROLL for (size_t part = 0; part < (size_t)v.panels; part++) {
    finish(v, tile, sums, part * v.per_panel, 1, (panel + (part * spacing)) * v.width);
  }
}

KP_INLINE void run_rows(const kp_tile *tile, kp_method method, int width, int rows) {
  const variant wide = variant_of(method, width, rows, panels_at_once(method, width, rows));
  const size_t runs = wide.panels > 1 ? tile->panels / wide.panels : 0;
  for (size_t run = 0; run < runs; run++) {
    run_panels(wide, tile, tile->reads_apart ? run : run * wide.panels,
               tile->reads_apart ? runs : 1);
  }
  for (size_t panel = runs * wide.panels; panel < tile->panels; panel++) {
    run_panels(variant_of(method, width, rows, 1), tile, panel, 1);
  }
}

KP_INLINE void run_tile(const kp_tile *tile, kp_method method, int width) {
  _Static_assert(MAX_TILE_ROWS == 12, "one line for each row count");
  const int rows = (int)tile->rows, most = max_rows(method, width);
  if (rows == 1) run_rows(tile, method, width, 1);
  if (rows == 2) run_rows(tile, method, width, 2);
  if (most >= 3 && rows == 3) run_rows(tile, method, width, 3);
  if (most >= 4 && rows == 4) run_rows(tile, method, width, 4);
  if (most >= 5 && rows == 5) run_rows(tile, method, width, 5);
  if (most >= 6 && rows == 6) run_rows(tile, method, width, 6);
  if (most >= 7 && rows == 7) run_rows(tile, method, width, 7);
  if (most >= 8 && rows == 8) run_rows(tile, method, width, 8);
  if (most >= 9 && rows == 9) run_rows(tile, method, width, 9);
  if (most >= 10 && rows == 10) run_rows(tile, method, width, 10);
  if (most >= 11 && rows == 11) run_rows(tile, method, width, 11);
  if (most >= 12 && rows == 12) run_rows(tile, method, width, 12);
}

static void f32_1(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F32, 1); }
static void f32_2(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F32, 2); }
static void f32_4(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F32, 4); }
static void f32_8(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F32, 8); }
static void f32_16(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F32, 16); }
static void f16_1(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F16, 1); }
static void f16_2(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F16, 2); }
static void f16_4(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F16, 4); }
static void f16_8(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F16, 8); }
static void f16_16(const kp_tile *tile) { run_tile(tile, KP_PLAIN_F16, 16); }
static void bf16_1(const kp_tile *tile) { run_tile(tile, KP_PLAIN_BF16, 1); }
static void bf16_2(const kp_tile *tile) { run_tile(tile, KP_PLAIN_BF16, 2); }
static void bf16_4(const kp_tile *tile) { run_tile(tile, KP_PLAIN_BF16, 4); }
static void bf16_8(const kp_tile *tile) { run_tile(tile, KP_PLAIN_BF16, 8); }
static void bf16_16(const kp_tile *tile) { run_tile(tile, KP_PLAIN_BF16, 16); }
#ifdef KP_HAS_PAIRS
static void twins_4(const kp_tile *tile) { run_tile(tile, KP_TWINS, 4); }
#endif
#ifdef KP_WINOGRAD_ROWS
static void winograd_16(const kp_tile *tile) { run_tile(tile, KP_WINOGRAD, 16); }
#endif
#ifdef KP_HAS_BF16_DOT
static void bf16_dot_16(const kp_tile *tile) { run_tile(tile, KP_BF16_DOT, 16); }
#endif
