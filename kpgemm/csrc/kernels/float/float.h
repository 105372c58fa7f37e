/* The tiles that multiply in floating point. */
#ifndef KPGEMM_KERNELS_FLOAT_H
#define KPGEMM_KERNELS_FLOAT_H

#include "base/sizes.h"
#include "base/types.h"
#include "kernels/family.h"
#include "kernels/output.h"

enum { KP_PANEL_WIDTHS = 5 };

/* From this many rows, a tile sums a 16-wide panel in one order, whatever panels it takes with it.
 */
enum { KP_IN_ORDER_ROWS = 4 };

/* Winograd's constants for one row of x. */
typedef struct {
  float scale, unscale; /* powers of two; 0 where the row must take the plain kernel */
  float term;           /* the sum of x0 * x1 over the staged block, after scaling */
} kp_row_terms;

typedef enum { KP_NO_PREFETCH, KP_INTO_L1, KP_INTO_L2 } kp_prefetch_level;

/* Where a tile prefetches. Each panel has a cursor that starts `ahead` bytes past it and moves by
 * `step` for each cache line that the tile consumes. With `wraps`, a cursor that reaches the end
 * of its panel moves on to the panel that the tile reads next. */
typedef struct {
  size_t ahead, step;
  bool wraps;
  bool outputs; /* it also fetches the lines of y that it is going to write */
  kp_prefetch_level level;
} kp_prefetch;

/* x @ w for a few rows, `depth` values of k, and a run of equal panels. */
typedef struct {
  size_t rows, depth, panels;
  const void *x;
  size_t x_stride; /* in bytes, like panel_stride */
  const void *w;
  size_t panel_stride;
  float *widened;     /* where a family that widens half weights leaves them, as dense panels */
  bool keeps_widened; /* false if no other tile reads them */
  kp_output output;
  size_t padding; /* if the run is one panel, as wide as a vector: its last columns, not written */
  /* The panels that are read together lie far apart, so that each stream runs on into its next
   * panel and the hardware's prefetcher never has to start again. */
  bool reads_apart;
  kp_prefetch prefetch;
  /* Winograd's tile subtracts the row terms and this share of the column terms. */
  const kp_row_terms *row_terms;
  const float *column_terms;
  float column_share;
} kp_tile;

/* One panel of a left operand (rows, depth) @ x (depth, columns). */
typedef struct {
  size_t rows, depth, columns;
  const float *w, *x;
  size_t x_stride;
  kp_output output; /* whose features are its rows */
} kp_sweep;

/* Rows of x for one tile, and the place for them in the form that its family reads. */
typedef struct {
  size_t rows, depth;
  const float *x;
  size_t x_stride;
  void *staged;
  size_t staged_stride; /* bytes for each row: room for depth + 16 floats */
  kp_row_terms *row_terms;
} kp_staging;

typedef struct {
  size_t row_step;     /* a tile computes a multiple of this many rows */
  size_t most_padding; /* of which this many may be missing */
  size_t max_rows;     /* in a tile, where `rows` rows are to be dealt */
  size_t columns;      /* that a tile of `rows` rows takes at once */
} kp_tile_shape;

/* A family of tiles. The plain ones take panels of any width, and the others full panels only. They
 * read x as `stage` wrote it, or in place if they have no such function. */
typedef struct kp_tile_family {
  unsigned needs;                                     /* features beyond its instruction set */
  void (*tile[KP_PANEL_WIDTHS])(const kp_tile *tile); /* by log2 of the panel's width */
  kp_tile_shape (*shape)(size_t width, size_t rows);
  void (*stage)(const kp_staging *staging);
  float (*sum_squares)(const float *values, size_t count); /* set if rows of x must be scaled */
  const struct kp_tile_family *widened; /* if it widens its weights, the one that reads them then */
  bool fetches_quarters; /* it reads one 16-wide panel at a time, and prefetches it as four */
} kp_tile_family;

typedef enum {
  KP_PLAIN_F32,
  KP_PLAIN_F16,
  KP_PLAIN_BF16,
  KP_TWINS,
  KP_PAIRS_F32,
  KP_PAIRS_F16,
  KP_PAIRS_BF16,
  KP_WIDENING_F16,
  KP_WIDENING_BF16,
  KP_WINOGRAD,
  KP_BF16_DOT,
  KP_TILE_FAMILIES
} kp_family_name;

typedef struct {
  const kp_tile_family *families[KP_TILE_FAMILIES]; /* NULL where the instruction set lacks one */
  void (*sweep)(const kp_sweep *sweep);
} kp_float_kernels;

KP_DECLARE_FAMILY(kp_float_kernels, kp_float);

#endif
