/* The vector steps of attention; driver/attend.c puts them in order.
 *
 * A tile holds a few vectors of queries, one query to a lane. Its arrays have a row of `width`
 * floats for each feature or key, so K needs no transpose and softmax no sum across lanes. A single
 * query would leave most lanes idle, so it has steps of its own whose lanes run over the keys. */
#ifndef KPGEMM_KERNELS_ATTENTION_ATTENTION_H
#define KPGEMM_KERNELS_ATTENTION_ATTENTION_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "kernels/family.h"

/* A block's scores stay in L1 beside the tile's queries and sums. */
enum { KP_BLOCK_KEYS = 64 };

/* kpgemm/shared/ops/attention.py says what each one does to the scores. */
typedef enum {
  KP_STEP_BIAS,
  KP_STEP_KEEP,
  KP_STEP_DROP,
  KP_STEP_CAUSAL,
  KP_STEP_CAUSAL_END,
  KP_STEP_TIMES,
  KP_STEP_FLOOR,
  KP_STEP_CAP,
  KP_STEP_CEILING,
  KP_STEP_KINDS
} kp_step_kind;

static inline bool kp_is_causal(kp_step_kind kind) {
  return kind == KP_STEP_CAUSAL || kind == KP_STEP_CAUSAL_END;
}

typedef struct {
  kp_step_kind kind;
  float value;
  bool adds, zeroes, opposite;
  int64_t shift;
} kp_score_step;

typedef struct {
  const float *data;
  size_t rows, columns, stride;
} kp_rows;

/* Both are NaN if any value is. */
typedef struct {
  float least, most;
} kp_extent;

/* A tile's softmax over the keys so far; each array has `width` values. */
typedef struct {
  float *peak;  /* the largest score */
  float *total; /* the sum of the weights */
  float *decay; /* what the last block's rise in the peak did to the earlier terms */
} kp_running_softmax;

/* Rows that will soon be needed. A head's rows are short and far apart, which the hardware does not
 * foresee, so a product prefetches `pace` of each part with each group of its own rows. */
enum { KP_UPCOMING_PARTS = 4 };
typedef struct {
  kp_rows parts[KP_UPCOMING_PARTS];
  size_t pace;
} kp_upcoming;

typedef struct {
  size_t lanes, tile_rows, tile_vectors;

  /* Writes the transpose of `from` times `factor` as tile rows, with 0 in the spare lanes. */
  void (*to_tile)(kp_rows from, float factor, float *tile, size_t width);
  /* The reverse, for `queries` lanes and `features` rows, with a divisor for each lane. */
  void (*from_tile)(const float *tile, size_t width, const float *divisors, size_t queries,
                    size_t features, float *to, size_t stride);
  /* scores = keys @ queries */
  void (*score)(kp_rows keys, const float *queries, float *scores, size_t width,
                kp_upcoming *upcoming);
  /* Turns `keys` rows of scores into weights: a fixed multiple of exp(score - peak). */
  void (*soften)(float *scores, size_t keys, size_t width, kp_running_softmax softmax);
  /* sums = sums * decay + values.T @ weights. Without `decay` the old sums are not read. */
  void (*mix)(kp_rows values, const float *weights, const float *decay, float *sums, size_t width,
              kp_upcoming *upcoming);

  /* The same for one query. `scores` has room for a whole number of vectors. */
  void (*score_one)(kp_rows keys, const float *query, float scale, float *scores);
  float (*soften_one)(float *scores, size_t keys); /* returns the total */
  void (*mix_one)(kp_rows values, const float *weights, float factor, float *to);

  /* Applies a step to whole vectors of scores. `operand` is laid out like them, and holds the bias,
   * or for a step that hides scores a number other than 0 at those. */
  void (*apply)(const kp_score_step *step, const float *operand, float *scores, size_t count);
  /* to[i] = 1 where mask[i] is `hiding`, else 0. */
  void (*mark_hidden)(const uint8_t *mask, size_t count, bool hiding, float *to);
  kp_extent (*extent)(kp_rows values);
  void (*copy)(kp_rows from, float *to);
} kp_attention_kernels;

KP_DECLARE_FAMILY(kp_attention_kernels, kp_attention);

#endif
