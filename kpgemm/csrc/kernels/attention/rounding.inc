/* Rounds queries, keys, values and weights to words; narrow.h describes the scheme. */
#include "kernels/integer/lanes.h"

typedef enum { BYTES, SHORTS, BFLOATS } number;

KP_INLINE size_t per_word(number type) { return type == BYTES ? 4 : 2; }

/* What the largest of some numbers is scaled to, so that no sum of `terms` products overflows.
 * bfloat16 needs no scale, and takes that of an integer with about the same error. */
KP_INLINE float levels_of(number type, size_t terms) {
  const float most = (float)(int32_t)__builtin_sqrtf(0x1.fffp30F / (float)terms);
  return type == BFLOATS ? 640 : type == BYTES && most > 127 ? 127 : most;
}

/* Compares magnitudes by their bits, so that a NaN is the largest. */
KP_INLINE vec larger(vec a, vec b) { return (vec)vec_integer_max((vec_mask)a, (vec_mask)b); }

KP_INLINE float largest_of_lanes(vec sizes) {
  KP_UNROLL for (int size = 1; size < KP_LANES; size *= 2) {
    vec other = sizes;
    vec_exchange(&sizes, &other, size);
    sizes = larger(sizes, other);
  }
  return sizes[0];
}

/* Gives what to multiply by before rounding, and stores its inverse. */
KP_INLINE vec choose_scales(vec peaks, float levels, float *scales) {
  const vec divisors = larger(peaks, vec_all(0x1p-112F)); /* a smaller one would overflow */
  const vec usual = vec_select(peaks == 0, peaks, divisors) * (1 / levels);
  /* This NaN has no sign, so `larger` keeps it and its products. */
  vec_store(scales, vec_select(peaks < INFINITY, usual, vec_all(NAN)));
  return levels / divisors;
}

static const uint32_t PLUS_128 = 0x80808080U;

/* Packs parts[i] * factors[i]. Bytes that may be negative get `PLUS_128` as their `bias`, which
 * keeps each from borrowing from the next. */
KP_INLINE vec_bits to_words(number type, const vec *parts, const vec *factors, uint32_t bias) {
  /* Adding this rounds to the nearest integer, and leaves that in the low bits. */
  const vec rounder = vec_all(0x1.8p23F);
  vec_bits bits[4];
  KP_UNROLL for (size_t i = 0; i < per_word(type); i++) {
    bits[i] = type == BFLOATS ? (vec_bits)(parts[i] * factors[i]) + 0x8000
                              : (vec_bits)vec_fma(parts[i], factors[i], rounder);
  }
  if (type == BFLOATS) return (bits[0] >> 16) | (bits[1] & 0xffff0000U);
  if (type == SHORTS) return (bits[0] & 0xffff) | (bits[1] << 16);
  const vec_bits rounders = (vec_bits)rounder + ((vec_bits)rounder << 8);
  return (bits[0] + (bits[1] << 8)) + ((bits[2] << 16) + (bits[3] << 24)) + (bias - rounders);
}

/* The same for numbers of either sign. Bytes stay 128 too large if they are to be unsigned. */
KP_INLINE vec_bits to_signed_words(number type, const vec *parts, const vec *factors,
                                   bool is_unsigned) {
  const vec_bits words = to_words(type, parts, factors, PLUS_128);
  return type == BYTES && !is_unsigned ? words ^ PLUS_128 : words;
}

KP_INLINE void store_words(uint32_t *to, vec_bits words) { memcpy(to, &words, sizeof words); }

/* Multiplies up to eight vectors by Sylvester's Hadamard matrix. */
KP_INLINE void butterflies(vec *rows, int count) {
  KP_UNROLL for (int round = 0; round < 3; round++) {
    const int apart = 1 << round;
    KP_UNROLL for (int i = 0; i < count; i++) {
      if (apart >= count || i & apart) continue;
      const vec a = rows[i], b = rows[i + apart];
      rows[i] = a + b;
      rows[i + apart] = a - b;
    }
  }
}

/* Features are rotated together in blocks of so many groups. */
KP_INLINE size_t rotated_groups(size_t depth) {
  return kp_min(depth & -depth, 64) / KP_FEATURE_GROUP;
}

KP_INLINE vec rotate_across_groups(vec *features, size_t depth, int groups) {
  vec peaks = vec_all(0);
  for (size_t first = 0; first < depth; first += (size_t)groups * KP_FEATURE_GROUP) {
    for (vec *at = features + first; at < features + first + KP_FEATURE_GROUP; at++) {
      vec rows[8];
      KP_UNROLL for (int i = 0; i < groups; i++) rows[i] = at[(size_t)i * KP_FEATURE_GROUP];
      if (groups > 2) rows[0] = -rows[0];
      butterflies(rows, groups);
      KP_UNROLL for (int i = 0; i < groups; i++) {
        at[(size_t)i * KP_FEATURE_GROUP] = rows[i];
        peaks = larger(peaks, vec_abs(rows[i]));
      }
    }
  }
  return peaks;
}

/* Spreads large features over the others, in one vector of a tile's lanes, and gives the largest
 * magnitudes. Rotating both Q and K only multiplies the scores by the length of a block. The
 * changes of sign keep features that are all alike from piling up in one. */
static vec rotate(const float *tile, size_t width, size_t size, vec *features) {
  const size_t depth = kp_round_up(size, KP_FEATURE_GROUP), groups = rotated_groups(depth);
  for (size_t first = 0; first < depth; first += KP_FEATURE_GROUP) {
    vec rows[KP_FEATURE_GROUP];
    KP_UNROLL for (size_t i = 0; i < KP_FEATURE_GROUP; i++) {
      rows[i] = first + i < size ? vec_load(tile + ((first + i) * width)) : vec_all(0);
    }
    rows[3] = -rows[3];
    rows[7] = -rows[7];
    butterflies(rows, KP_FEATURE_GROUP);
    KP_UNROLL for (size_t i = 0; i < KP_FEATURE_GROUP; i++) features[first + i] = rows[i];
  }
  if (groups == 8) return rotate_across_groups(features, depth, 8);
  if (groups == 4) return rotate_across_groups(features, depth, 4);
  if (groups == 2) return rotate_across_groups(features, depth, 2);
  return rotate_across_groups(features, depth, 1);
}

/* Rounds the queries or keys in the first `count` lanes of `from`. Gives the largest scale. */
KP_INLINE float round_lanes(number type, bool is_unsigned, const float *from, size_t count,
                            size_t width, const kp_narrow_tile *tile, uint32_t *words,
                            float *scales) {
  const size_t depth = kp_round_up(tile->size, KP_FEATURE_GROUP);
  const float levels = levels_of(type, depth);
  vec *features = (vec *)tile->scratch, largest = vec_all(0);
  for (size_t lane = 0; lane < count; lane += KP_LANES) {
    const vec peaks = rotate(from + lane, width, tile->size, features);
    const vec factor = choose_scales(peaks, levels, scales + lane);
    const vec factors[] = {factor, factor, factor, factor};
    largest = larger(largest, vec_load(scales + lane));
    uint32_t *to = words + lane;
    for (size_t i = 0; i < depth; i += per_word(type), to += width) {
      store_words(to, to_signed_words(type, features + i, factors, is_unsigned));
    }
  }
  return largest_of_lanes(largest);
}

/* The largest magnitude in each of the rows from `first` on, one to a lane. */
static vec peaks_of_rows(kp_rows rows, size_t first) {
  vec peaks[KP_LANES] = {0};
  for (size_t row = 0; row < KP_LANES && first + row < rows.rows; row++) {
    const float *from = rows.data + ((first + row) * rows.stride);
    vec peak = vec_all(0);
    for (size_t i = 0; i < rows.columns; i += KP_LANES) {
      peak = larger(peak, vec_abs(vec_load_some(from + i, rows.columns - i)));
    }
    peaks[row] = peak;
  }
  vec_transpose(peaks, 1);
  KP_UNROLL for (size_t i = 1; i < KP_LANES; i++) peaks[0] = larger(peaks[0], peaks[i]);
  return peaks[0];
}

/* The last word repeats the last value where it has room, and its weights there are 0. */
KP_INLINE void round_values(number type, bool is_unsigned, kp_rows values, kp_narrow_block *block) {
  const size_t stride = kp_round_up(values.columns, KP_SQUARE);
  float inverses[KP_BLOCK_KEYS];
  for (size_t key = 0; key < values.rows; key += KP_LANES) {
    vec_store(inverses + key,
              choose_scales(peaks_of_rows(values, key), levels_of(type, KP_BLOCK_KEYS),
                            block->value_scales + key));
  }
  uint32_t *to = block->values;
  for (size_t key = 0; key < values.rows; key += per_word(type), to += stride) {
    const float *rows[4];
    vec parts[4], factors[4];
    KP_UNROLL for (size_t i = 0; i < per_word(type); i++) {
      const size_t row = kp_min(key + i, values.rows - 1);
      rows[i] = values.data + (row * values.stride);
      factors[i] = vec_load_all(inverses + row);
    }
    for (size_t at = 0; at < values.columns; at += KP_LANES) {
      KP_UNROLL for (size_t i = 0; i < per_word(type); i++) {
        parts[i] = vec_load_some(rows[i] + at, values.columns - at);
      }
      store_words(to + at, to_signed_words(type, parts, factors, is_unsigned));
    }
  }
}

/* Rounds weights that are already multiplied by their values' scales. */
KP_INLINE void round_weights(number type, int vectors, size_t keys, float *weights,
                             const kp_narrow_tile *tile, float *scales) {
  const size_t width = (size_t)vectors * KP_LANES;
  vec inverses[KP_TILE_VECTORS];
  uint32_t *words = tile->weights;
  if (keys % per_word(type)) memset(weights + (keys * width), 0, 3 * width * sizeof(float));
  KP_UNROLL for (int v = 0; v < vectors; v++) {
    const float levels = type == BYTES ? 255 : levels_of(type, KP_BLOCK_KEYS);
    const size_t lane = (size_t)v * KP_LANES;
    inverses[v] = choose_scales(vec_load(tile->largest_weights + lane), levels, scales + lane);
  }
  for (size_t key = 0; key < keys; key += per_word(type), words += width) {
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      const size_t lane = (size_t)v * KP_LANES;
      const vec factors[] = {inverses[v], inverses[v], inverses[v], inverses[v]};
      vec parts[4];
      KP_UNROLL for (size_t i = 0; i < per_word(type); i++) {
        parts[i] = vec_load(weights + ((key + i) * width) + lane);
      }
      store_words(words + lane, to_words(type, parts, factors, 0));
    }
  }
}
