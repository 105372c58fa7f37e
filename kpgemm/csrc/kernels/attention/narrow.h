/* Attention's two products on narrow numbers: int8, int16 or bfloat16.
 *
 * A word is 32 bits of such numbers that are neighbours along a sum: features in Q and K, and keys
 * in V and the weights. Each query, key and value has a scale of its own, so a hidden key cannot
 * affect how another is rounded. A value's scale is multiplied into its weights, which then get one
 * scale for each query and block. Whatever is not finite gets a scale of NaN. */
#ifndef KPGEMM_KERNELS_ATTENTION_NARROW_H
#define KPGEMM_KERNELS_ATTENTION_NARROW_H

#include "kernels/attention/attention.h"

/* Q and K are padded to whole groups of features, and arrays of words have room for whole squares.
 * A product takes its rows in whole register tiles, so it may read and write some spare ones. */
enum { KP_FEATURE_GROUP = 8, KP_SQUARE = 16, KP_SPARE_ROWS = 8 };

/* One block of keys and values. */
typedef struct {
  size_t count;
  float largest_scale; /* of the keys; NaN if any is */
  float key_scales[KP_BLOCK_KEYS + KP_SPARE_ROWS], value_scales[KP_BLOCK_KEYS];
  uint32_t *keys;   /* rows of KP_BLOCK_KEYS words */
  uint32_t *values; /* rows of `value_size` words, rounded up to a square's side */
} kp_narrow_block;

/* One tile of queries. Each array has rows of `width` elements. */
typedef struct {
  size_t size, value_size, width;
  uint32_t *queries, *weights;
  float *scales;
  float largest_scale;
  float stretch;          /* how much the steps multiply a score's error by */
  bool zeroes;            /* whether a step sets weights to 0 between `soften` and `mix` */
  float *largest_weights; /* in the last block */
  /* For each query, how high those scores may truly be that were rounded too coarsely to trust. */
  float *doubts;
  float *scratch; /* a vector for each feature, in whole groups */
} kp_narrow_tile;

typedef struct {
  size_t per_word;
  /* These two read what `to_tile` wrote, with a width of KP_BLOCK_KEYS for the keys. */
  void (*stage_queries)(const float *queries, kp_narrow_tile *tile);
  void (*stage_block)(const float *keys, kp_rows values, const kp_narrow_tile *tile,
                      kp_narrow_block *block);
  /* As in kp_attention_kernels. But `soften` also updates the doubts, and multiplies each weight by
   * its value's scale, and `mix` always reads the sums. */
  void (*score)(const kp_narrow_block *block, const kp_narrow_tile *tile, float *scores,
                kp_upcoming *upcoming);
  void (*soften)(const kp_narrow_block *block, const kp_narrow_tile *tile, float *scores,
                 kp_running_softmax softmax);
  void (*mix)(const kp_narrow_block *block, const kp_narrow_tile *tile, float *weights,
              const float *decay, float *sums, kp_upcoming *upcoming);
} kp_narrow_kernels;

/* Each has the lanes and the tile width of the float32 kernels that run beside it. */
extern const kp_narrow_kernels kp_attention_int8_amx, kp_attention_bf16_amx,
    kp_attention_int8_avx512_vnni, kp_attention_int8_avx_vnni, kp_attention_int8_neon_dot,
    kp_attention_int16_avx512_vnni, kp_attention_int16_avx_vnni, kp_attention_int16_avx2,
    kp_attention_bf16_avx512, kp_attention_bf16_neon;

#endif
