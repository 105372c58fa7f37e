/* Kernels that first convert x into a form of their own: the integer tiles, and AMX's.
 *
 * `stage` converts rows of x. `accumulate` multiplies staged rows by panels of weights, and
 * finishes the sums into a kp_output. It knows nothing of how a weight is stored or a product is
 * cut, so a driver may pick its rows in any order, and add several products into one tile. */
#ifndef KPGEMM_KERNELS_STAGED_H
#define KPGEMM_KERNELS_STAGED_H

#include <string.h>

#include "formats/integer.h"
#include "kernels/family.h"
#include "kernels/forms.h"
#include "kernels/output.h"
#include "kernels/parts.h"
#include "kernels/soon.h"

/* Rows that kp_place_rows has given room. The integer kernels take any of them, in any order and
 * more than once; AMX's floating-point kernels need them as they were placed. */
typedef struct {
  size_t count;
  char *const *at;
  float *scales;  /* one for each entry of `at` */
  const float *x; /* what they are staged from, `depth` values in each row */
  size_t x_stride, depth;
  const kp_pixels *pixels; /* instead of x, for an integer kernel; `x_stride` then counts pixels */
} kp_staged_rows;

/* Some features and columns of a matrix in panels of 16. An integer matrix is padded with zeros to
 * whole panels, and so are its scales and sums. AMX reads on to a multiple of 64 features. */
typedef struct {
  const char *data;
  size_t column_bytes; /* a panel starts at its first column times this */
  size_t first, depth; /* the features, in whole steps of 16 */
  size_t columns;
  const float *scales; /* of an integer matrix's columns */
  const void *sums;    /* int32: of each column over these features, if the scheme has them */
  bool streams;        /* it is unlikely to be in L2, and so worth prefetching */
} kp_panels;

typedef struct {
  kp_staged_rows x;
  const float *factors; /* integer kernels multiply each feature by its own, before all else */
  kp_panels w;          /* the first that the rows will meet; they are padded to its depth */
  kp_output output;     /* for the first row and column */
  bool outputs_are_far; /* y is unlikely to be in L2 */
  kp_soon *soon;        /* or NULL */
  void *scratch;        /* `scratch_bytes` for each feature, in whole steps of 64 */
} kp_staged_work;

/* Winograd's tiles along one line of an image. Each point of each tile becomes a staged row. */
typedef struct {
  kp_conv_form form;
  size_t tiles;
  kp_range columns; /* of those that the tiles read, the ones that are not padding */
  kp_pixels x;
  kp_range rows;                /* the same for the rows */
  size_t row_step, column_step; /* in pixels, from the first that is not padding */
  size_t padded_depth;
  const float *factors;
  char *const *at; /* indexed by point * point_step + tile * tile_step, like `scales` */
  float *scales;
  size_t point_step, tile_step;
  float *scratch; /* KP_TILE_LINE_ROWS rows, of kp_tile_line_stride floats */
} kp_tile_line;

/* The scratch holds one tile, one joined pixel, and two batches of points that wait for their
 * scales. */
enum {
  KP_TILE_BATCH = 2 * KP_MOST_POINTS,
  KP_TILE_LINE_ROWS = (KP_MOST_POINTS * KP_MOST_POINTS) + 1 + (2 * KP_TILE_BATCH)
};

static inline size_t kp_tile_line_stride(size_t depth) {
  return ((depth + KP_ROTATED - 1) / KP_ROTATED * KP_ROTATED) + 16;
}

typedef struct {
  size_t tile_rows, strip;
  size_t x_bytes, scratch_bytes; /* for each feature */
  size_t header_bytes;           /* further ones in each row, after a byte for each feature */
  size_t interleaved; /* so many staged rows take turns, a cache line at a time: a power of two */
  bool prefetches;    /* whether `accumulate` works through the list `soon` */
  /* Turns stored scales into floats, in whole steps of 16. NULL where weights have none. */
  void (*read_scales)(const char *mantissas, const char *exponents, kp_range scales, float *to);
  void (*stage)(const kp_staged_work *work);
  void (*stage_tiles)(const kp_tile_line *line); /* of the integer kernels */
  void (*accumulate)(const kp_staged_work *work);
  kp_activator *activate;
} kp_staged_kernels;

/* The room that one staged row of `depth` features takes. */
static inline size_t kp_staged_stride(const kp_staged_kernels *kernels, size_t depth) {
  const size_t bytes = (kp_round_up(depth, 32) * kernels->x_bytes) + kernels->header_bytes;
  return kp_padded_stride(bytes / sizeof(float)) * sizeof(float);
}

/* `memory` starts on a cache line. It has room for `tile_rows` more, since AMX loads whole tiles.
 */
static inline void kp_place_rows(const kp_staged_kernels *kernels, size_t count, size_t depth,
                                 char *memory, char **at) {
  const size_t stride = kp_staged_stride(kernels, depth);
  for (size_t row = 0; row < count; row++) {
    const size_t turn = row & (kernels->interleaved - 1);
    at[row] = memory + ((row - turn) * stride) + (turn * KP_CACHE_LINE);
  }
  /* A row with the scale 0 need not be staged, but its header is still read. */
  for (size_t row = 0; kernels->header_bytes && row < count; row++) {
    memset(at[row] + depth, 0, kernels->header_bytes);
  }
}

#endif
