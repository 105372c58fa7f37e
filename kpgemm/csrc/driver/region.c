#include "driver/region.h"

#include <math.h>
#include <string.h>

#include "driver/tasks.h"
#include "formats/half.h"
#include "kernels/basic/basic.h"

/* Columns that are finished together: transposed, then activated, while they are in cache. */
enum { SPAN = 256, TRANSPOSED_SPAN = 64 };
/* Multiplying this many rows takes longer than fetching the next weights, even from memory. */
enum { SHARING_ROWS = 48 };

/* A block of rows and of k, and the scratch that serves it. */
typedef struct {
  const kp_problem *problem;
  const kp_blocking *plan;
  kp_range tiles, depth;
  size_t first_row, rows;
  size_t sharers, shared_step; /* the first tiles, which prefetch; and their cursors' step */
  const float *x;              /* at the block's corner, with its rows dense in k */
  size_t x_stride;
  size_t staged_stride;
  /* Scratch; each is used only where the product needs it. */
  char *staged, *joined;
  float *upright_x, *upright_y, *widened;
  kp_row_terms *row_terms;
} block;

static bool x_is_transposed(const kp_problem *problem) { return problem->x_depth != 1; }
static bool y_is_transposed(const kp_problem *problem) { return problem->y_column != 1; }
static bool is_staged(const kp_blocking *plan) { return plan->own->stage != NULL; }

/* A last odd row is staged as its own twin. */
static size_t staged_rows(const kp_blocking *plan) { return kp_round_up(plan->tile_rows, 2); }

static kp_range rows_of(const block *b, size_t tile) {
  return (kp_range){kp_tile_start(b->plan, tile) - b->first_row,
                    kp_tile_start(b->plan, tile + 1) - b->first_row};
}

static const float *column_terms(const kp_problem *problem) {
  return (const float *)problem->w + (problem->format.k * problem->format.n);
}

/* Picks the power of two that brings each row to the weights' size. Rows that are zero, not
 * finite or extreme get none. */
static void scale_rows(const block *b) {
  const kp_problem *problem = b->problem;
  const size_t k = problem->format.k;
  const float norm = column_terms(problem)[problem->format.n];
  for (size_t i = 0; i < b->rows; i++) {
    float squares =
        b->plan->own->sum_squares(problem->x + ((b->first_row + i) * problem->x_row), k);
    float scale = 0;
    if (squares > 0x1p-80F && squares < 0x1p80F) {
      scale = kp_float_of(kp_bits_of(norm * sqrtf(2 * (float)k / squares)) & 0x7f800000);
    }
    b->row_terms[i] = (kp_row_terms){scale, scale ? 1 / scale : 0, 0};
  }
}

static bool takes_own_tile(const block *b, size_t tile) {
  if (tile == b->plan->rows.tiles) return false;
  if (!b->plan->own->sum_squares) return true;
  kp_range rows = rows_of(b, tile);
  while (rows.begin < rows.end && b->row_terms[rows.begin].scale) rows.begin++;
  return rows.begin == rows.end;
}

static char *staged_tile(const block *b, size_t tile) {
  return b->staged + ((tile - b->tiles.begin) * staged_rows(b->plan) * b->staged_stride);
}

static void stage_x(block *b) {
  const kp_problem *problem = b->problem;
  const size_t depth = kp_length(b->depth);
  b->x = problem->x + (b->first_row * problem->x_row) + (b->depth.begin * problem->x_depth);
  b->x_stride = problem->x_row;
  if (x_is_transposed(problem)) {
    b->x_stride = kp_padded_stride(depth);
    kp_basic()->transpose(b->x, problem->x_depth, depth, b->rows, b->upright_x, b->x_stride, NULL);
    b->x = b->upright_x;
  }
  for (size_t tile = b->tiles.begin; is_staged(b->plan) && tile < b->tiles.end; tile++) {
    if (!takes_own_tile(b, tile)) continue;
    kp_range rows = rows_of(b, tile);
    b->plan->own->stage(&(kp_staging){kp_length(rows), depth, b->x + (rows.begin * b->x_stride),
                                      b->x_stride, staged_tile(b, tile), b->staged_stride,
                                      b->row_terms + rows.begin});
  }
}

/* `to` stands at the block's first row. */
static void move_to_rows(kp_tile *tile, const block *b, const kp_output *to, kp_range rows) {
  tile->rows = kp_length(rows);
  tile->x = b->x + (rows.begin * b->x_stride);
  tile->x_stride = b->x_stride * sizeof(float);
  tile->output = kp_output_at(*to, rows.begin * to->stride, 0);
}

/* Whether the weights pass in chunks, each prefetched while the one before is in use. Even a lone
 * tile of pairs needs that on wide panels, unless it reads them in place and from L2. */
static bool takes_chunks(const block *b) {
  const kp_blocking *plan = b->plan;
  if (kp_length(b->tiles) > 1 || plan->own->widened) return true;
  return plan->own->fetches_quarters && b->problem->format.layout == KP_KN16 &&
         plan->lone_level != KP_NO_PREFETCH;
}

/* A lone tile prefetches just ahead of itself. */
static void prefetch_alone(const block *b, kp_tile *tile, size_t panel_bytes) {
  tile->prefetch = (kp_prefetch){.ahead = kp_min(b->plan->lone_ahead, panel_bytes),
                                 .step = KP_CACHE_LINE,
                                 .wraps = true,
                                 .level = b->plan->lone_level};
  /* Long streams pay for their dearer output only on weights that come from beyond L2. */
  tile->reads_apart = panel_bytes * tile->panels >= kp_this_machine()->l2 / 2;
}

/* Several share the next run between them, so that memory is busy for longer than the first one
 * takes. Returns how far each starts past the one before. */
static size_t prefetch_shared(const block *b, kp_tile *tile, size_t column, size_t width) {
  const bool is_last = column + (tile->panels * width) == b->problem->format.n;
  const size_t stream_columns = b->plan->own->fetches_quarters ? kp_min(width, 4) : width;
  tile->reads_apart = false;
  tile->prefetch = (kp_prefetch){.ahead = tile->panels * tile->panel_stride,
                                 .step = b->shared_step,
                                 .outputs = b->plan->outputs_are_far,
                                 .level = is_last ? KP_NO_PREFETCH : KP_INTO_L2};
  return kp_div(tile->depth * stream_columns * b->plan->weight_bytes, b->sharers);
}

static void run_plain_tiles(const block *b, kp_tile *tile, const kp_output *to, size_t width,
                            kp_range rows) {
  const kp_tile_family *plain = b->plan->plain;
  const kp_row_split split = kp_split_rows(plain->shape(width, kp_length(rows)), kp_length(rows));
  for (size_t i = 0; i < split.tiles; i++) {
    move_to_rows(tile, b, to,
                 (kp_range){rows.begin + kp_split_start(split, i),
                            rows.begin + kp_split_start(split, i + 1)});
    plain->tile[__builtin_ctzl(width)](tile);
  }
}

/* Runs every tile of the block over the run of equal panels that `tile` points to, from `column`
 * on. Where the first one widens the weights, the others of its family read what it left. */
static void run_tiles(const block *b, kp_tile *tile, const kp_output *to, size_t column,
                      size_t width) {
  const kp_blocking *plan = b->plan;
  const void *w = tile->w;
  const size_t panel_stride = tile->panel_stride;
  size_t share = 0;
  if (takes_chunks(b)) {
    share = prefetch_shared(b, tile, column, width);
  } else {
    prefetch_alone(b, tile, tile->depth * width * b->plan->weight_bytes);
  }
  /* One or two panels leave room for the rows of two tiles. */
  const size_t together = plan->joins_tiles && width == 16 && tile->panels <= 2 ? 2 : 1;
  tile->prefetch.step = kp_min(together * tile->prefetch.step, KP_CACHE_LINE);
  for (size_t index = b->tiles.begin; index < b->tiles.end; index += together) {
    if (index > b->tiles.begin) tile->prefetch.ahead += together * share;
    if (index >= b->tiles.begin + b->sharers) tile->prefetch.level = KP_NO_PREFETCH;
    const size_t last = kp_min(index + together, b->tiles.end) - 1;
    const kp_range rows = {rows_of(b, index).begin, rows_of(b, last).end};
    if (column >= plan->columns || !takes_own_tile(b, index)) {
      tile->w = w;
      tile->panel_stride = panel_stride;
      run_plain_tiles(b, tile, to, width, rows);
      continue;
    }
    const kp_tile_family *own = plan->own;
    if (own->widened && index > b->tiles.begin) {
      own = own->widened;
      tile->w = tile->widened;
      tile->panel_stride = tile->depth * width * sizeof(float);
    }
    move_to_rows(tile, b, to, rows);
    if (is_staged(plan)) {
      tile->x = staged_tile(b, index);
      tile->x_stride = b->staged_stride;
      tile->row_terms = b->row_terms + rows.begin;
    }
    own->tile[__builtin_ctzl(width)](tile);
  }
}

__attribute__((always_inline)) static inline void spread_rows(const char *from, size_t bytes,
                                                              size_t count, char *to,
                                                              size_t stride) {
  for (size_t i = 0; i < count; i++) memcpy(to + (i * stride), from + (i * bytes), bytes);
}

/* Copies the block's part of the narrow panels into one of `width` columns, padded with zeros. */
static void join_panels(const block *b, size_t width) {
  const size_t k = b->problem->format.k, n = b->problem->format.n, first = n - b->plan->joined;
  const size_t element = b->plan->weight_bytes, depth = kp_length(b->depth);
  memset(b->joined, 0, depth * width * element);
  for (size_t column = first, narrow = 0; column < n; column += narrow) {
    narrow = kp_panel_width(b->problem->format.layout, n - column);
    const size_t skipped = (column * k) + (b->depth.begin * narrow);
    const char *from = (const char *)b->problem->w + (skipped * element);
    char *to = b->joined + ((column - first) * element);
#pragma GCC unroll 5 /* a copy of a constant size is one instruction */
    for (size_t bytes = 2; bytes < KP_CACHE_LINE; bytes *= 2) {
      if (bytes == narrow * element) spread_rows(from, bytes, depth, to, width * element);
    }
  }
}

/* `to` stands at the first of the joined columns. */
static void run_joined(const block *b, kp_tile *tile, const kp_output *to) {
  const size_t width = kp_basic()->lanes;
  join_panels(b, width);
  tile->w = b->joined;
  tile->panels = 1;
  tile->panel_stride = 0;
  tile->padding = width - b->plan->joined;
  tile->reads_apart = false;
  tile->prefetch = (kp_prefetch){.level = KP_NO_PREFETCH};
  for (size_t index = b->tiles.begin; index < b->tiles.end; index++) {
    run_plain_tiles(b, tile, to, width, rows_of(b, index));
  }
}

/* `to` stands at the first of `columns`. One tile is filled in and changed field by field, since
 * clearing or copying it takes longer than a small product. */
static void run_columns(const block *b, const kp_output *to, kp_range columns) {
  const kp_problem *problem = b->problem;
  const size_t k = problem->format.k, element = b->plan->weight_bytes;
  kp_tile tile;
  tile.depth = kp_length(b->depth);
  tile.widened = b->widened;
  tile.keeps_widened = kp_length(b->tiles) > 1;
  tile.padding = 0;
  for (size_t column = columns.begin, taken = 0; column < columns.end; column += taken) {
    const size_t passed = column - columns.begin;
    const kp_output here = kp_output_at(*to, passed, passed);
    if (column + b->plan->joined == problem->format.n) {
      run_joined(b, &tile, &here);
      return;
    }
    const size_t width = kp_panel_width(problem->format.layout, problem->format.n - column);
    const bool in_own_columns = column < b->plan->columns;
    taken = (in_own_columns ? kp_min(columns.end, b->plan->columns) : columns.end) - column;
    if (takes_chunks(b)) taken = kp_min(taken, b->plan->chunk);
    taken &= ~(width - 1);
    tile.panels = taken >> __builtin_ctzl(width);
    tile.panel_stride = k * width * element;
    tile.w = (const char *)problem->w + (((column * k) + (b->depth.begin * width)) * element);
    if (b->plan->own->sum_squares) {
      /* Each block takes off its share, so the running sum stays as small as the answer. */
      tile.column_terms = column_terms(problem) + column;
      tile.column_share = (float)tile.depth / (float)k;
    }
    run_tiles(b, &tile, &here, column, width);
  }
}

/* The tiles write to scratch, and the addend joins on the way from there to y. */
static void run_transposed(const block *b, kp_output to, kp_range columns) {
  const size_t width = kp_length(columns), stride = kp_padded_stride(width);
  const bool tiles_activate = !to.addend && kp_tiles_activate(to.activation);
  kp_output upright = {b->upright_y, stride, to.bias, NULL, {0}};
  if (tiles_activate) upright.activation = to.activation;
  run_columns(b, &upright, columns);
  to.stride = b->problem->y_column;
  kp_basic()->transpose(upright.y, stride, b->rows, width, to.y, to.stride, to.addend);
  if (!tiles_activate) kp_activate_rows(kp_basic()->activate, &to, width, b->rows);
}

static void run_span(const block *b, kp_range columns) {
  const kp_problem *problem = b->problem;
  const size_t corner =
      (b->first_row * problem->output.stride) + (columns.begin * problem->y_column);
  const kp_output to = kp_output_of_pass(kp_output_at(problem->output, corner, columns.begin),
                                         b->depth.begin == 0, b->depth.end == problem->format.k);
  if (y_is_transposed(problem)) {
    run_transposed(b, to, columns);
    return;
  }
  run_columns(b, &to, columns);
  if (!kp_tiles_activate(to.activation)) {
    kp_activate_rows(kp_basic()->activate, &to, b->rows, kp_length(columns));
  }
}

static size_t span_width(const kp_problem *problem, const kp_blocking *plan) {
  if (y_is_transposed(problem)) return kp_round_up(TRANSPOSED_SPAN, plan->strip);
  return kp_tiles_activate(problem->output.activation) ? problem->format.n
                                                       : kp_round_up(SPAN, plan->strip);
}

static void choose_sharers(block *b) {
  b->sharers = 1;
  b->shared_step = KP_CACHE_LINE;
  if (kp_length(b->tiles) == 1 || b->plan->own->widened) return;
  /* The rows left over take too little time for a share. */
  const size_t full_tiles = kp_min(b->tiles.end, b->plan->rows.tiles) - b->tiles.begin;
  b->sharers = kp_max(kp_min(full_tiles, kp_ceil_div(SHARING_ROWS, b->plan->tile_rows)), 1);
  b->shared_step = kp_ceil_div(KP_CACHE_LINE, b->sharers);
}

static void run_blocks(block *b, kp_range tiles, kp_range columns) {
  const kp_blocking *plan = b->plan;
  const size_t k = b->problem->format.k, span = span_width(b->problem, plan);
  for (; kp_length(tiles); tiles.begin = b->tiles.end) {
    b->tiles = (kp_range){tiles.begin,
                          tiles.begin + kp_next_block(kp_length(tiles), plan->block_tiles, 1)};
    b->first_row = kp_tile_start(plan, b->tiles.begin);
    b->rows = kp_tile_start(plan, b->tiles.end) - b->first_row;
    choose_sharers(b);
    if (plan->own->sum_squares) scale_rows(b);
    b->depth.end = 0;
    do {
      b->depth.begin = b->depth.end;
      b->depth.end += kp_next_block(k - b->depth.begin, plan->depth, KP_DEPTH_STEP);
      stage_x(b);
      for (size_t column = columns.begin; column < columns.end; column += span) {
        run_span(b, (kp_range){column, kp_min(column + span, columns.end)});
      }
    } while (b->depth.end < k);
  }
}

/* Sets what stays the same for all blocks. */
__attribute__((always_inline)) static inline void lay_out(const kp_tiled_product *product,
                                                          kp_arena *scratch, block *b) {
  const kp_problem *problem = b->problem = product->problem;
  const kp_blocking *plan = b->plan = &product->blocking;
  const size_t rows = kp_min(plan->tiles, plan->block_tiles) * staged_rows(plan);
  const size_t depth = kp_min(problem->format.k, plan->depth), staged = is_staged(plan) ? rows : 0;
  const size_t widened = plan->own->widened ? kp_min(plan->chunk, plan->columns) : 0;
  const size_t span = y_is_transposed(problem) ? kp_padded_stride(span_width(problem, plan)) : 0;
  b->staged_stride = kp_padded_stride(depth + 16) * sizeof(float);
  b->widened = kp_carve(scratch, widened, depth * sizeof(float));
  b->joined = kp_carve(scratch, plan->joined ? depth : 0, KP_CACHE_LINE);
  b->staged = kp_carve(scratch, staged, b->staged_stride);
  b->upright_x = kp_carve(scratch, x_is_transposed(problem) ? rows : 0, b->staged_stride);
  b->upright_y = kp_carve(scratch, rows * span, sizeof(float));
  b->row_terms = kp_carve(scratch, staged, sizeof(kp_row_terms));
}

static void run_region(const void *product, kp_range tiles, kp_range columns, void *scratch) {
  block b; /* clearing it would take longer than a small product */
  lay_out(product, &(kp_arena){scratch, 0}, &b);
  run_blocks(&b, tiles, columns);
}

kp_regions kp_tiled_regions(const kp_tiled_product *product) {
  block unused;
  kp_arena needed = {0};
  lay_out(product, &needed, &unused);
  return (kp_regions){product->blocking.tiles, product->blocking.cut, needed.used, run_region,
                      product};
}
