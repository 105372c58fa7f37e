/* What the integer tiles of one instruction set share. */
#include "kernels/integer/integer.h"

#include "kernels/integer/quantize.inc"

#include "kernels/integer/activate.inc"
#include "kernels/integer/output.inc"
#include "kernels/integer/points.inc"

enum { PANEL_VECTORS = KP_INTEGER_PANEL / KP_LANES };

/* A round takes four steps. A step is one row of each panel: four bytes of every column. */
enum { STEPS = 4, ROUND_BYTES = STEPS * KP_CACHE_LINE };

/* All rows share one offset. Two panels share a pointer, since an address may add a stride. */
typedef struct {
  const char *x[MOST_ROWS], *w[2];
  size_t offset, panel_stride;
} position;

KP_INLINE const char *row_at(position at, int row) { return at.x[row] + at.offset; }

KP_INLINE const char *weights_at(position at, int step, int j) {
  const int panel = j / PANEL_VECTORS;
  return at.w[panel / 2] + (panel % 2 * at.panel_stride) + ((size_t)step * KP_CACHE_LINE) +
         (j % PANEL_VECTORS * sizeof(vec));
}

/* The empty assembly keeps the compiler from holding an address for each row, panel and step, which
 * is more than it has registers, and from parking the rows' pointers in vectors. */
KP_INLINE void advance(position *at, int rows, int vectors, size_t x_bytes) {
  at->offset += x_bytes;
  __asm__("" : "+r"(at->offset));
  if (vectors > PANEL_VECTORS) __asm__("" : "+r"(at->panel_stride));
  KP_UNROLL for (int i = 0; i < rows; i++) __asm__("" : "+r"(at->x[i]));
  KP_UNROLL for (int i = 0; i < 2; i++) {
    if (vectors > 2 * PANEL_VECTORS * i) at->w[i] += ROUND_BYTES;
    if (vectors > 2 * PANEL_VECTORS * i) __asm__("" : "+r"(at->w[i]));
  }
}

/* Stores leave in order, so a tile's misses in y can take as long as its arithmetic. */
KP_INLINE void prefetch_outputs(int rows, int vectors, const kp_output *to) {
  for (int i = 0; i < rows; i++) {
    KP_UNROLL for (size_t at = 0; at < vectors * sizeof(vec); at += KP_CACHE_LINE) {
      prefetch_to_l2((uintptr_t)(to->y + (i * to->stride)) + at);
      if (to->addend) prefetch_to_l2((uintptr_t)(to->addend + (i * to->stride)) + at);
    }
  }
}

/* What a tile prefetches in each round: `step` bytes from `at` on, in pairs of lines. With a step
 * of OWN_PANELS, it is the weights `at` bytes ahead of its own. `at` is an integer, since it runs
 * past the weight. */
typedef struct {
  uintptr_t at;
  size_t step;
} lookahead;

enum { OWN_PANELS = 1, OWN_AHEAD = 1024, MOST_SHARERS = 8, MOST_STEP = 1024 };

KP_INLINE void prefetch_lines(uintptr_t at, int lines) {
  KP_UNROLL for (int line = 0; line < lines; line++) {
    prefetch_to_l2(at + ((size_t)line * KP_CACHE_LINE));
  }
}

KP_INLINE void look_ahead(lookahead *next, position at, int vectors) {
  if (next->step == 0) return;
  if (next->step == OWN_PANELS) {
    KP_UNROLL for (int j = 0; j < vectors; j += PANEL_VECTORS) {
      uintptr_t panel = (uintptr_t)weights_at(at, 0, j) + next->at;
      __asm__("" : "+r"(panel));
      prefetch_lines(panel, STEPS);
    }
    return;
  }
  uintptr_t line = next->at;
  next->at += next->step;
  do {
    prefetch_lines(line, 2);
  } while ((line += 2 * (size_t)KP_CACHE_LINE) < next->at);
}

/* Tiles of one height, one below another. The first `sharers` prefetch weights, each `share` bytes
 * further on. The others prefetch `soon_step` bytes of the work's list in each round. */
typedef struct {
  size_t row, tiles;
  kp_range columns;
  lookahead weights;
  size_t sharers, share, soon_step, soon_bytes;
} tile_run;

KP_INLINE lookahead next_lookahead(const kp_staged_work *work, tile_run *run) {
  if (run->sharers) {
    run->sharers--;
    run->weights.at += run->share;
    return (lookahead){run->weights.at - run->share, run->weights.step};
  }
  const uintptr_t at = kp_take_soon(work->soon, run->soon_bytes);
  return (lookahead){at, at ? run->soon_step : 0};
}

/* All that a tile needs. A shallow tile is over in 200 cycles, so little may be left to work out.
 */
typedef struct {
  char *const *x;
  const char *w, *sums;
  size_t panel_stride, end;
  tile_output output;
} tile_place;

/* Makes the compiler read a value again where it is needed, and not hold it through the rounds. */
#define FORGET(value) __asm__("" : "+m"(value))

/* Leaves `run` at the tile after its last. */
typedef void rows_kernel(size_t rows, const kp_staged_work *work, tile_run *run);

/* Rows are dealt evenly to tiles. The first ones share the prefetching of the next strip into L2,
 * so that memory is busy for longer than one of them takes. */
KP_INLINE void run_strips(const kp_staged_work *work, size_t most_rows, size_t strip,
                          size_t round_depth, rows_kernel *kernel) {
  const kp_panels *w = &work->w;
  const size_t rows = work->x.count;
  if (rows <= most_rows) {
    tile_run run = {.tiles = 1,
                    .columns = {0, w->columns},
                    .weights = {OWN_AHEAD, OWN_PANELS},
                    .sharers = w->streams ? SIZE_MAX : 0};
    kernel(rows, work, &run);
    return;
  }
  const size_t tiles = kp_ceil_div(rows, most_rows), each = kp_div(rows, tiles);
  const size_t taller = rows - (each * tiles);
  const size_t sharers = w->streams ? kp_min(tiles, MOST_SHARERS) : 0;
  const size_t step = sharers ? kp_ceil_div(strip / KP_INTEGER_PANEL * ROUND_BYTES, sharers) : 0;
  tile_run run = {.share = step * (w->column_bytes * KP_INTEGER_PANEL / ROUND_BYTES)};
  if (work->soon) {
    const float round = (float)(most_rows * kp_min(strip, w->columns) * round_depth);
    run.soon_step = kp_min((size_t)(work->soon->pace * round) + 2, MOST_STEP);
    run.soon_bytes = run.soon_step * (w->depth / round_depth);
  }
  for (size_t column = 0; column < w->columns; column += strip) {
    run.row = 0;
    run.columns = (kp_range){column, kp_min(column + strip, w->columns)};
    run.weights = (lookahead){(uintptr_t)w->data + ((column + strip) * w->column_bytes), step};
    run.sharers = sharers;
    run.tiles = taller;
    if (taller) kernel(each + 1, work, &run);
    run.tiles = tiles - taller;
    kernel(each, work, &run);
  }
}
