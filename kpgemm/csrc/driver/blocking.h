/* How a product is cut. Everything that decides the order of a sum is fixed here, from the shape
 * and the machine alone, so tasks may divide the tiles in any way. */
#ifndef KPGEMM_DRIVER_BLOCKING_H
#define KPGEMM_DRIVER_BLOCKING_H

#include "formats/panels.h"
#include "kernels/float/float.h"

/* Rows dealt evenly to tiles in multiples of `step`, so that no thin tile is left over. */
typedef struct {
  size_t tiles, step;
  size_t steps, taller; /* each tile has `steps`, and the first `taller` tiles one more */
} kp_row_split;

typedef struct {
  const kp_tile_family *own, *plain; /* `plain` takes the rows and panels that `own` cannot */
  size_t m, weight_bytes;            /* the latter of one stored weight */
  kp_row_split rows;                 /* for `own`; any rows left over are one more tile */
  size_t tiles;                      /* that one included */
  size_t tile_rows;                  /* the tallest tile's */
  size_t strip;                      /* the columns that the widest tile takes at once */
  size_t cut;                        /* tasks may cut between columns on its multiples */
  size_t columns;                    /* those that `own` takes */
  size_t joined;                     /* the last columns, whose narrow panels run as one; or 0 */
  size_t block_tiles;                /* whose block of x stays in L2 */
  size_t depth;                      /* of a block */
  size_t chunk;      /* columns whose block of weights stays close while the tiles pass it */
  size_t lone_ahead; /* how a block of one tile prefetches */
  kp_prefetch_level lone_level;
  bool joins_tiles;     /* two tiles may run as one, where the weights are narrow */
  bool outputs_are_far; /* y is unlikely to be in L2, and so worth prefetching */
} kp_blocking;

/* Block depths are multiples of this: of every kernel's round, and of a cache line. */
enum { KP_DEPTH_STEP = 48 };

/* Completes a plan whose two families are set. `reuse_distance` is as in driver/reuse.h, and
 * affects only prefetching. */
void kp_plan_blocks(const kp_machine *machine, const kp_format *format, size_t m,
                    size_t reuse_distance, kp_blocking *plan);

static inline kp_row_split kp_split_rows(kp_tile_shape shape, size_t rows) {
  if (shape.row_step == 1 && rows <= shape.max_rows) return (kp_row_split){1, 1, rows, 0};
  size_t steps = kp_div(rows + shape.most_padding, shape.row_step);
  size_t tiles = kp_ceil_div(steps, kp_div(shape.max_rows, shape.row_step));
  size_t each = kp_div(steps, tiles);
  return (kp_row_split){tiles, shape.row_step, each, steps - (each * tiles)};
}

static inline size_t kp_split_start(kp_row_split split, size_t tile) {
  return split.step * ((tile * split.steps) + kp_min(tile, split.taller));
}

/* The first row of a tile, or m for the one past the last. */
static inline size_t kp_tile_start(const kp_blocking *blocking, size_t tile) {
  return tile < blocking->tiles ? kp_split_start(blocking->rows, tile) : blocking->m;
}

#endif
