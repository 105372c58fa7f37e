/* What each instruction set offers the driver. Kernels never allocate or schedule. */
#ifndef KPGEMM_KERNELS_KERNELS_H
#define KPGEMM_KERNELS_KERNELS_H

#include "kpgemm.h"

/* How a tile multiplies. The first three read x in place and take panels of any width; the others
 * read x as their `stage` function wrote it, and take full panels only. */
typedef enum {
  KP_PLAIN_F32,
  KP_PLAIN_F16,
  KP_PLAIN_BF16,
  KP_TWINS,    /* 4-wide panels, few rows: two rows share each vector of x */
  KP_PAIRS,    /* 4-wide panels, many rows: vectors run over rows, two weights are broadcast */
  KP_WINOGRAD, /* f32-fast */
  KP_BF16_DOT, /* bf16 */
  KP_METHODS
} kp_method;

enum { KP_PANEL_WIDTHS = 5, KP_CACHE_LINE = 64 };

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

/* y = x @ w + bias + addend for a few rows, `depth` values of k, and a run of equal panels. */
typedef struct {
  size_t rows, depth, panels;
  const void *x;
  size_t x_stride; /* in bytes, like panel_stride */
  const void *w;
  size_t panel_stride;
  float *y;
  size_t y_stride;
  const float *bias;   /* or NULL */
  const float *addend; /* strided like y, which it may be; or NULL */
  bool relu;
  /* The panels that are read together lie far apart, so that each stream runs on into its next
   * panel and the hardware's prefetcher never has to start again. */
  bool reads_apart;
  kp_prefetch prefetch;
  /* KP_WINOGRAD subtracts the row terms and this share of the column terms. */
  const kp_row_terms *row_terms;
  const float *column_terms;
  float column_share;
} kp_tile;

/* y (rows, columns) = one panel of a left operand @ x (depth, columns) + bias + addend. */
typedef struct {
  size_t rows, depth, columns;
  const float *w, *x;
  size_t x_stride;
  float *y;
  size_t y_stride;
  const float *bias, *addend; /* as in kp_tile, but the bias has a value for each row */
  bool relu;
} kp_sweep;

/* Rows of x for one tile, and the place for them in the form that its method reads. */
typedef struct {
  size_t rows, depth;
  const float *x;
  size_t x_stride;
  void *staged;
  size_t staged_stride; /* bytes for each row: room for depth + 16 floats */
  kp_row_terms *row_terms;
} kp_staging;

typedef struct {
  void (*tile[KP_PANEL_WIDTHS])(const kp_tile *tile); /* by log2 of the panel's width */
  void (*stage)(const kp_staging *staging);
} kp_method_kernels;

typedef struct {
  size_t row_step;     /* a tile computes a multiple of this many rows */
  size_t most_padding; /* of which this many may be missing */
  size_t max_rows;
  size_t columns; /* that a tile of `rows` rows takes at once */
} kp_tile_shape;

typedef struct {
  const char *name;
  size_t lanes;
  kp_method_kernels methods[KP_METHODS]; /* zero where the instruction set lacks one */
  kp_tile_shape (*shape)(kp_method method, size_t width, size_t rows);
  void (*sweep)(const kp_sweep *sweep);
  void (*activate)(kp_activation activation, float *values, size_t count);
  /* to (columns, rows) = the transpose of from (rows, columns), plus `addend` unless NULL. */
  void (*transpose)(const float *from, size_t from_stride, size_t rows, size_t columns, float *to,
                    size_t to_stride, const float *addend);
  float (*sum_squares)(const float *values, size_t count);
  /* The roofline's probes: a run of multiply-adds that returns its FLOPs, and a read. */
  double (*spin)(size_t rounds);
  void (*read)(const float *values, size_t count);
} kp_kernels;

extern const kp_kernels kp_kernels_avx512, kp_kernels_avx2, kp_kernels_neon, kp_kernels_portable;

#endif
