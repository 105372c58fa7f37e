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
 * is more than it has registers. */
KP_INLINE void advance(position *at, int vectors, size_t x_bytes) {
  at->offset += x_bytes;
  __asm__("" : "+r"(at->offset));
  KP_UNROLL for (int i = 0; i < 2; i++) {
    if (vectors > 2 * PANEL_VECTORS * i) at->w[i] += ROUND_BYTES;
    if (vectors > 2 * PANEL_VECTORS * i) __asm__("" : "+r"(at->w[i]));
  }
}

/* Stores leave in order, so a tile's misses in y can take as long as its arithmetic. */
KP_INLINE void prefetch_outputs(int rows, int vectors, const kp_output *to, size_t row,
                                size_t column) {
  const float *y = to->y + (row * to->stride) + column;
  KP_UNROLL for (int i = 0; i < rows; i++) {
    KP_UNROLL for (size_t at = 0; at < vectors * sizeof(vec); at += KP_CACHE_LINE) {
      prefetch_to_l2((uintptr_t)(y + (i * to->stride)) + at);
    }
  }
}

/* What a tile prefetches in each round. `at` is an integer, since it runs past the weight. */
typedef struct {
  uintptr_t at;
  size_t step;
  size_t lines; /* from `at` on: 0, 2, 4 or 8. Or OWN_PANELS, `at` bytes ahead of the tile */
} lookahead;

enum { OWN_PANELS = 1, OWN_AHEAD = 1024, MOST_SHARERS = 8 };

KP_INLINE void prefetch_lines(uintptr_t at, int lines) {
  KP_UNROLL for (int line = 0; line < lines; line++) {
    prefetch_to_l2(at + ((size_t)line * KP_CACHE_LINE));
  }
}

KP_INLINE void look_ahead(lookahead *next, position at, int vectors) {
  if (next->lines == 0) return;
  if (next->lines == OWN_PANELS) {
    KP_UNROLL for (int j = 0; j < vectors; j += PANEL_VECTORS) {
      uintptr_t panel = (uintptr_t)weights_at(at, 0, j) + next->at;
      __asm__("" : "+r"(panel));
      prefetch_lines(panel, STEPS);
    }
    return;
  }
  prefetch_lines(next->at, 2);
  if (next->lines > 2) prefetch_lines(next->at + (2 * (size_t)KP_CACHE_LINE), 2);
  if (next->lines > 4) prefetch_lines(next->at + (4 * (size_t)KP_CACHE_LINE), 4);
  next->at += next->step;
}

typedef void rows_kernel(size_t rows, const kp_staged_work *work, size_t row, kp_range columns,
                         lookahead next);

/* Rows are dealt evenly to tiles. The first ones share the prefetching of the next strip into L2,
 * so that memory is busy for longer than one of them takes. */
KP_INLINE void run_strips(const kp_staged_work *work, size_t most_rows, size_t strip,
                          rows_kernel *kernel) {
  const kp_panels *w = &work->w;
  const size_t rows = work->x.count;
  if (rows <= most_rows) {
    kernel(rows, work, 0, (kp_range){0, w->columns},
           (lookahead){.at = OWN_AHEAD, .lines = w->streams ? OWN_PANELS : 0});
    return;
  }
  const size_t tiles = kp_ceil_div(rows, most_rows), each = kp_div(rows, tiles);
  const size_t taller = rows - (each * tiles), sharers = kp_min(tiles, MOST_SHARERS);
  const size_t step = kp_ceil_div(strip / KP_INTEGER_PANEL * ROUND_BYTES, sharers);
  const size_t share = step * (w->column_bytes * KP_INTEGER_PANEL / ROUND_BYTES);
  size_t lines = 2;
  while (lines * KP_CACHE_LINE < step) lines *= 2;
  for (size_t column = 0; column < w->columns; column += strip) {
    const kp_range columns = {column, kp_min(column + strip, w->columns)};
    lookahead next = {(uintptr_t)w->data + ((column + strip) * w->column_bytes), step, 0};
    for (size_t tile = 0, row = 0; tile < tiles; tile++, next.at += share) {
      next.lines = w->streams && tile < sharers ? lines : 0;
      kernel(each + (tile < taller), work, row, columns, next);
      row += each + (tile < taller);
    }
  }
}
