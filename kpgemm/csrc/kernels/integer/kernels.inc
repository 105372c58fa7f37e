/* What the integer tiles of one instruction set share. */
#include "kernels/integer/integer.h"

#include "kernels/integer/quantize.inc"

#include "kernels/integer/activate.inc"
#include "kernels/integer/output.inc"

enum { PANEL_VECTORS = KP_INTEGER_PANEL / KP_LANES };

/* A round takes four steps. A step is one row of each panel: four bytes of every column. */
enum { STEPS = 4, ROUND_BYTES = STEPS * KP_CACHE_LINE };

/* Three rows or two panels share a pointer, since an address may add a stride once or twice. */
typedef struct {
  const char *x[2], *w[2];
  size_t x_stride, panel_stride;
} position;

KP_INLINE const char *row_at(position at, int row) {
  return at.x[row / 3] + (row % 3 * at.x_stride);
}

KP_INLINE const char *weights_at(position at, int step, int j) {
  const int panel = j / PANEL_VECTORS;
  return at.w[panel / 2] + (panel % 2 * at.panel_stride) + ((size_t)step * KP_CACHE_LINE) +
         (j % PANEL_VECTORS * sizeof(vec));
}

/* The empty assembly keeps the compiler from holding an address for each row, panel and step, which
 * is more than it has registers. */
KP_INLINE void advance(position *at, int rows, int vectors, size_t x_bytes) {
  KP_UNROLL for (int i = 0; i < 2; i++) {
    if (rows > 3 * i) at->x[i] += x_bytes;
    if (rows > 3 * i) __asm__("" : "+r"(at->x[i]));
    if (vectors > 2 * PANEL_VECTORS * i) at->w[i] += ROUND_BYTES;
    if (vectors > 2 * PANEL_VECTORS * i) __asm__("" : "+r"(at->w[i]));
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
    // NOLINTNEXTLINE(*-int-to-ptr)
    __builtin_prefetch((const char *)at + ((size_t)line * KP_CACHE_LINE), 0, 2);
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

typedef void rows_kernel(size_t rows, const kp_staged_block *block, const kp_staged_output *output,
                         size_t row, kp_range columns, lookahead next);

/* Rows are dealt evenly to tiles. The first ones share the prefetching of the next strip into L2,
 * so that memory is busy for longer than one of them takes. */
KP_INLINE void run_strips(const kp_staged_block *block, const kp_staged_output *output,
                          size_t most_rows, size_t strip, rows_kernel *kernel) {
  const kp_segments *shape = &block->segments;
  if (block->rows <= most_rows) {
    kernel(block->rows, block, output, 0, output->columns,
           (lookahead){.at = OWN_AHEAD, .lines = block->streams ? OWN_PANELS : 0});
    return;
  }
  const size_t tiles = kp_ceil_div(block->rows, most_rows), each = kp_div(block->rows, tiles);
  const size_t taller = block->rows - (each * tiles), column_bytes = shape->depth * shape->element;
  const size_t sharers = kp_min(tiles, MOST_SHARERS);
  const size_t step = kp_ceil_div(strip / KP_INTEGER_PANEL * ROUND_BYTES, sharers);
  const size_t share = step * (column_bytes * KP_INTEGER_PANEL / ROUND_BYTES);
  size_t lines = 2;
  while (lines * KP_CACHE_LINE < step) lines *= 2;
  for (size_t column = output->columns.begin; column < output->columns.end; column += strip) {
    const kp_range columns = {column, kp_min(column + strip, output->columns.end)};
    lookahead next = {(uintptr_t)segment_at(block) + ((column + strip) * column_bytes), step, 0};
    for (size_t tile = 0, row = 0; tile < tiles; tile++, next.at += share) {
      next.lines = block->streams && tile < sharers ? lines : 0;
      kernel(each + (tile < taller), block, output, row, columns, next);
      row += each + (tile < taller);
    }
  }
}
