/* Builds one instruction set's narrow kernels from the macros and the vector header of its file. */
#include <math.h>

#include "kernels/attention/narrow.h"
#include "kernels/attention/upcoming.h"

#include "kernels/attention/rounding.inc"
#include "kernels/attention/weights.inc"

/* The rounding error that a score may be expected to have before its query is doubted. */
static const float MOST_SCORE_ERRORS[] = {[BYTES] = 0.25F, [SHORTS] = 0.015F, [BFLOATS] = 0.07F};
/* A score may be off by this many times that error. The bound stays under any mask's fill, so that
 * a hidden key raises no doubt. */
static const float RARE_ERRORS = 8, MOST_DOUBT = 4096;

typedef enum { SCORES, MIX } stage;

typedef struct {
  const uint32_t *left; /* word (row, step) is at row + step * step_stride */
  size_t step_stride, rows, steps;
  uint32_t *right;
  const float *lane_scales;
  const float *row_scales, *decay; /* the first for SCORES, and the second for MIX */
  float *result;
  float *scratch; /* as large as a block's scores */
  kp_upcoming *upcoming;
} word_product;

KP_INLINE void write_sum(number type, stage which, word_product p, size_t row, float *to,
                         vec_bits bits, vec scale, vec decay) {
  const vec sum = type == BFLOATS ? (vec)bits : __builtin_convertvector((vec_mask)bits, vec);
  vec_store(to, which == MIX ? vec_fma(sum, scale, vec_load(to) * decay)
                             : sum * (scale * p.row_scales[row]));
}

#ifdef KP_ON_AMX
#include "kernels/attention/squares.inc"
#else
#include "kernels/attention/dots.inc"
#endif

KP_INLINE void stage_queries(number type, const float *queries, kp_narrow_tile *tile) {
  const size_t width = tile->width, depth = kp_round_up(tile->size, KP_FEATURE_GROUP);
  const float unrotate = 1 / (float)(rotated_groups(depth) * KP_FEATURE_GROUP);
  tile->largest_scale =
      unrotate * round_lanes(type, false, queries, width, width, tile, tile->queries, tile->scales);
  for (size_t lane = 0; lane < width; lane += KP_LANES) {
    vec_store(tile->scales + lane, vec_load(tile->scales + lane) * unrotate);
    vec_store(tile->doubts + lane, vec_all(-INFINITY));
  }
}

KP_INLINE void stage_block(number type, const float *keys, kp_rows values,
                           const kp_narrow_tile *tile, kp_narrow_block *block) {
  block->count = values.rows;
  block->largest_scale = round_lanes(type, has_unsigned_rows(SCORES), keys, values.rows,
                                     KP_BLOCK_KEYS, tile, block->keys, block->key_scales);
  round_values(type, has_unsigned_rows(MIX), values, block);
#ifdef KP_ON_AMX
  arrange_rows(block->keys, KP_BLOCK_KEYS, values.rows,
               kp_round_up(tile->size, KP_FEATURE_GROUP) / per_word(type));
  arrange_rows(block->values, kp_round_up(values.columns, KP_SQUARE), values.columns,
               kp_ceil_div(values.rows, per_word(type)));
#endif
}

KP_INLINE void score_words(number type, const kp_narrow_block *block, const kp_narrow_tile *tile,
                           float *scores, kp_upcoming *upcoming) {
  const word_product p = {.left = block->keys,
                          .step_stride = KP_BLOCK_KEYS,
                          .rows = block->count,
                          .steps = kp_round_up(tile->size, KP_FEATURE_GROUP) / per_word(type),
                          .right = tile->queries,
                          .lane_scales = tile->scales,
                          .row_scales = block->key_scales,
                          .result = scores,
                          .scratch = scores,
                          .upcoming = upcoming};
  KP_UNROLL for (int vectors = 1; vectors <= KP_TILE_VECTORS; vectors++) {
    if (tile->width == (size_t)vectors * KP_LANES) multiply_words(type, SCORES, vectors, p);
  }
}

/* A score's error is about its two scales times levels * sqrt(depth) / 6: each term is off by
 * 1 / sqrt(12) of a step, twice, times a number of about 0.4 of the levels. */
KP_INLINE void add_doubts(number type, const kp_narrow_block *block, const kp_narrow_tile *tile,
                          const float *scores) {
  const size_t depth = kp_round_up(tile->size, KP_FEATURE_GROUP);
  const float spread = tile->stretch * levels_of(type, depth) * __builtin_sqrtf((float)depth) / 6;
  if (tile->largest_scale * spread * block->largest_scale <= MOST_SCORE_ERRORS[type]) return;
  for (size_t lane = 0; lane < tile->width; lane += KP_LANES) {
    const vec spreads = vec_load(tile->scales + lane) * spread;
    vec doubts = vec_load(tile->doubts + lane);
    for (size_t key = 0; key < block->count; key++) {
      const vec errors = spreads * block->key_scales[key];
      const vec highest = vec_load(scores + (key * tile->width) + lane) +
                          vec_at_most(errors * RARE_ERRORS, vec_all(MOST_DOUBT));
      doubts = vec_select((errors > MOST_SCORE_ERRORS[type]) & (highest > doubts), highest, doubts);
    }
    vec_store(tile->doubts + lane, doubts);
  }
}

KP_INLINE void soften_and_scale(number type, int vectors, const kp_narrow_block *block,
                                const kp_narrow_tile *tile, float *scores,
                                kp_running_softmax softmax) {
  const size_t width = (size_t)vectors * KP_LANES, keys = block->count;
  vec peaks[KP_TILE_VECTORS], totals[KP_TILE_VECTORS] = {0}, largest[KP_TILE_VECTORS] = {0};
  find_peaks(scores, keys, softmax, vectors, peaks);
  for (size_t key = 0; key < keys; key++) {
    const vec scale = vec_load_all(block->value_scales + key);
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      float *at = scores + (key * width) + ((size_t)v * KP_LANES);
      const vec weight =
          quick_exp(vec_load(at) - peaks[v], WEIGHT_GAIN, type == BYTES ? ROUGH : FAIR);
      totals[v] += weight;
      largest[v] = larger(largest[v], weight * scale);
      vec_store(at, weight * scale);
    }
  }
  KP_UNROLL for (int v = 0; v < vectors; v++)
      vec_store(tile->largest_weights + ((size_t)v * KP_LANES), largest[v]);
  advance_softmax(softmax, vectors, peaks, totals);
}

KP_INLINE void soften_words(number type, const kp_narrow_block *block, const kp_narrow_tile *tile,
                            float *scores, kp_running_softmax softmax) {
  add_doubts(type, block, tile, scores);
  KP_UNROLL for (int vectors = 1; vectors <= KP_TILE_VECTORS; vectors++) {
    if (tile->width == (size_t)vectors * KP_LANES)
      soften_and_scale(type, vectors, block, tile, scores, softmax);
  }
}

/* A weight that has become 0 since the softmax must not set a scale. A NaN stays. */
static void find_largest_weights(size_t keys, const float *weights, const kp_narrow_tile *tile) {
  for (size_t lane = 0; lane < tile->width; lane += KP_LANES) {
    vec largest = vec_abs(vec_load(tile->largest_weights + lane) * 0);
    for (size_t key = 0; key < keys; key++)
      largest = larger(largest, vec_load(weights + (key * tile->width) + lane));
    vec_store(tile->largest_weights + lane, largest);
  }
}

KP_INLINE void mix_words(number type, const kp_narrow_block *block, const kp_narrow_tile *tile,
                         float *weights, const float *decay, float *sums, kp_upcoming *upcoming) {
  float scales[KP_TILE_VECTORS * KP_LANES];
  const word_product p = {.left = block->values,
                          .step_stride = kp_round_up(tile->value_size, KP_SQUARE),
                          .rows = tile->value_size,
                          .steps = kp_ceil_div(block->count, per_word(type)),
                          .right = tile->weights,
                          .lane_scales = scales,
                          .decay = decay,
                          .result = sums,
                          .scratch = weights,
                          .upcoming = upcoming};
  if (tile->zeroes) find_largest_weights(block->count, weights, tile);
  KP_UNROLL for (int vectors = 1; vectors <= KP_TILE_VECTORS; vectors++) {
    if (tile->width != (size_t)vectors * KP_LANES) continue;
    round_weights(type, vectors, block->count, weights, tile, scales);
    multiply_words(type, MIX, vectors, p);
  }
}

/* Defines the descriptor `name`, for one type of number. */
#define KP_NARROW_KERNELS(name, type)                                                              \
  static void name##_queries(const float *queries, kp_narrow_tile *tile) {                         \
    stage_queries(type, queries, tile);                                                            \
  }                                                                                                \
  static void name##_block(const float *keys, kp_rows values, const kp_narrow_tile *tile,          \
                           kp_narrow_block *block) {                                               \
    stage_block(type, keys, values, tile, block);                                                  \
  }                                                                                                \
  static void name##_score(const kp_narrow_block *block, const kp_narrow_tile *tile,               \
                           float *scores, kp_upcoming *upcoming) {                                 \
    score_words(type, block, tile, scores, upcoming);                                              \
  }                                                                                                \
  static void name##_soften(const kp_narrow_block *block, const kp_narrow_tile *tile,              \
                            float *scores, kp_running_softmax softmax) {                           \
    soften_words(type, block, tile, scores, softmax);                                              \
  }                                                                                                \
  static void name##_mix(const kp_narrow_block *block, const kp_narrow_tile *tile, float *weights, \
                         const float *decay, float *sums, kp_upcoming *upcoming) {                 \
    mix_words(type, block, tile, weights, decay, sums, upcoming);                                  \
  }                                                                                                \
  const kp_narrow_kernels name = {                                                                 \
      (type) == BYTES ? 4 : 2, name##_queries, name##_block, name##_score,                         \
      name##_soften,           name##_mix}
