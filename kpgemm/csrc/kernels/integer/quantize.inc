/* Quantizes rows of x, each with a scale of its own. For int8 every step is one rounded operation
 * on each value, in an order that does not depend on the vectors' width. */

#include "kernels/integer/lanes.h"
#ifdef KP_PAIRED_ROWS
#include "kernels/integer/notes.inc"
#endif

/* How a tile wants x. */
typedef enum {
  BYTES,
  BYTES_WITH_NOTES, /* see notes.inc */
  BYTES_PLUS_128,
  BYTES_AS_SHORTS,     /* int8 values in 16 bits */
  EVEN_THEN_ODD_BYTES, /* the same, with every four in the order 0, 2, 1, 3 */
  SHORTS
} x_form;

KP_INLINE size_t bytes_of(x_form form) { return form <= BYTES_PLUS_128 ? 1 : 2; }

KP_INLINE const kp_quantization *scheme_of(x_form form) {
  return form == SHORTS ? &KP_INT16_SCHEME : &KP_INT8_SCHEME;
}

enum { BLOCK_VECTORS = KP_ROTATED / KP_LANES };

/* A row whose size is outside these bounds is first moved towards them, by a power of two. */
static const float LEAST_PEAK = 0x1p-40F, MOST_PEAK = 0x1p50F;

KP_INLINE void read_scales(const kp_quantization *scheme, const char *mantissas,
                           const char *exponents, kp_range scales, float *to) {
  const size_t bytes = scheme->bytes, end = kp_round_up(scales.end, KP_INTEGER_PANEL);
  for (size_t i = scales.begin; i < end; i += KP_LANES, to += KP_LANES) {
    const vec_bits exponent = (vec_bits)vec_load_integers(exponents + (i * bytes), bytes);
    const vec_mask mantissa = vec_load_integers(mantissas + (i * bytes), bytes);
    vec_store(to, __builtin_convertvector(mantissa, vec) * (vec)((exponent + 127) << 23));
  }
}

#define KP_PARTNER(i, apart) (((i) ^ (apart)) % KP_LANES)
#define KP_SIGN_OF_SELF(i, apart) ((i) & (apart) ? -1.F : 1.F)
#define KP_BUTTERFLY(v, apart) \
  vec_fma(v, (vec){KP_EACH_LANE(KP_SIGN_OF_SELF, apart)}, KP_SHUFFLE(v, v, KP_PARTNER, apart))

/* Multiplies a block by Sylvester's Hadamard matrix, the widest butterflies first. */
KP_INLINE void rotate(vec block[BLOCK_VECTORS]) {
  KP_UNROLL for (int round = 1; round <= 4; round++) {
    const int apart = BLOCK_VECTORS >> round;
    KP_UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
      if (apart == 0 || i & apart) continue;
      const vec a = block[i], b = block[i + apart];
      block[i] = a + b;
      block[i + apart] = a - b;
    }
  }
  KP_UNROLL for (int i = 0; i < BLOCK_VECTORS; i++) {
    if (KP_LANES > 8) block[i] = KP_BUTTERFLY(block[i], 8);
    if (KP_LANES > 4) block[i] = KP_BUTTERFLY(block[i], 4);
    block[i] = KP_BUTTERFLY(block[i], 2);
    block[i] = KP_BUTTERFLY(block[i], 1);
  }
}

/* Compares magnitudes by their bits, so that a NaN is the largest. */
KP_INLINE vec larger(vec a, vec b) { return (vec)vec_integer_max((vec_mask)a, (vec_mask)b); }

KP_INLINE float largest_lane(vec sizes) {
  if (KP_LANES > 8) sizes = larger(sizes, KP_SHUFFLE(sizes, sizes, KP_PARTNER, 8));
  if (KP_LANES > 4) sizes = larger(sizes, KP_SHUFFLE(sizes, sizes, KP_PARTNER, 4));
  sizes = larger(sizes, KP_SHUFFLE(sizes, sizes, KP_PARTNER, 2));
  return larger(sizes, KP_SHUFFLE(sizes, sizes, KP_PARTNER, 1))[0];
}

/* One pixel's channels: in place, or joined in `spare`. */
KP_INLINE const float *pixel_at(const kp_pixels *x, size_t index, float *spare) {
  const kp_conv_part *part = x->parts;
  if (part->channels >= x->depth) return part->data + (index * part->channels);
  for (size_t joined = 0; joined < x->depth; joined += part->channels, part++) {
    const float *from = part->data + (index * part->channels);
    size_t at = 0;
    for (; at + KP_LANES <= part->channels; at += KP_LANES)
      vec_store(spare + joined + at, vec_load(from + at));
    const size_t rest = part->channels - at;
    if (rest) vec_store_first(spare + joined + at, vec_load_first(from + at, rest), rest);
  }
  return spare;
}

typedef struct {
  vec peak, squares[2];
} extent;

/* `vectors` vectors of x times their factors, of which `count` values are real. `size` may be NULL.
 */
KP_INLINE void prepare_block(const kp_quantization *scheme, int vectors, const float *x,
                             size_t count, const float *factors, float *to, extent *size) {
  vec block[BLOCK_VECTORS] = {{0}};
  KP_UNROLL for (int i = 0; i < vectors; i++) {
    const size_t at = (size_t)i * KP_LANES;
    block[i] = at < count ? vec_load_some(x + at, count - at) * vec_load(factors + at) : vec_all(0);
  }
  if (scheme->rotates) rotate(block);
  KP_UNROLL for (int i = 0; i < vectors; i++) {
    vec_store(to + ((size_t)i * KP_LANES), block[i]);
    if (!size) continue;
    size->peak = larger(size->peak, vec_abs(block[i]));
    if (scheme->norm) size->squares[i % 2] = vec_fma(block[i], block[i], size->squares[i % 2]);
  }
}

/* Writes the floats that are to be rounded, and gives their largest magnitude and their scale. */
KP_INLINE float prepare_row(const kp_staged_work *work, const kp_quantization *scheme,
                            const float *x, float *to, float *scale) {
  const float *factors = work->factors;
  const size_t depth = work->x.depth, padded = work->w.depth;
  const int last_vectors = scheme->rotates ? BLOCK_VECTORS : KP_INTEGER_PANEL / KP_LANES;
  extent size = {{0}, {{0}}};
  size_t k = 0;
  for (; k + KP_ROTATED <= depth; k += KP_ROTATED) {
    prepare_block(scheme, BLOCK_VECTORS, x + k, KP_ROTATED, factors + k, to + k, &size);
  }
  /* A short block is rotated with zeros, which gives its values, and then copies of them. */
  for (; k < padded; k += (size_t)last_vectors * KP_LANES) {
    const size_t from = kp_min(k, depth);
    prepare_block(scheme, last_vectors, x + from, depth - from, factors + k, to + k, &size);
  }
  const float peak = largest_lane(size.peak);
  *scale = peak * (1 / scheme->peak);
  if (scheme->norm) {
    const float by_norm =
        __builtin_sqrtf(vec_sum(size.squares[0] + size.squares[1])) * (1 / scheme->norm);
    if (by_norm > *scale) *scale = by_norm;
  }
  return peak;
}

/* For a row that is zero, tiny, huge or not finite. Gives the scale to round by, and its own. */
static float prepare_odd_row(const kp_staged_work *work, const kp_quantization *scheme,
                             const float *x, float peak, float *to, float *scale) {
  const float shift = peak < LEAST_PEAK ? 0x1p86F : 0x1p-86F;
  for (size_t k = 0; k < work->x.depth; k += KP_LANES) {
    /* A feature with no weights may be of any size, and must not overflow. */
    const vec values = vec_load_some(x + k, work->x.depth - k);
    const vec factors = vec_load(work->factors + k);
    vec_store(to + k, vec_select(factors != 0, values * shift, values));
  }
  float shifted = 0;
  peak = prepare_row(work, scheme, to, to, &shifted);
  const bool is_usable = peak >= 0x1p-60F && shifted < 0x1p60F;
  *scale = is_usable ? shifted / shift : (peak < 1 ? 0 : __builtin_nanf(""));
  if (!is_usable) memset(to, 0, work->w.depth * sizeof *to);
  return is_usable ? shifted : 1;
}

#define KP_EVEN_THEN_ODD(i, unused) (((i) & ~3) + ((i) % 2 * 2) + ((i) / 2 % 2))

/* Adding this rounds to the nearest integer, and leaves that in the low bits. */
KP_INLINE vec rounder_of(x_form form) {
  return vec_all(0x1.8p23F + (form == BYTES_PLUS_128 ? 128.F : 0.F));
}

/* `count` values, to which the rounder has been added. */
KP_INLINE void store_rounded(x_form form, const vec *rounded, size_t count, char *to) {
  const size_t element = bytes_of(form), vectors = count / KP_LANES, joined = 4 / element;
  vec_mask lanes[BLOCK_VECTORS];
  KP_UNROLL for (size_t i = 0; i < vectors; i++) {
    const vec each = rounded[i];
    lanes[i] = (vec_mask)(form == EVEN_THEN_ODD_BYTES ? KP_SHUFFLE(each, each, KP_EVEN_THEN_ODD, 0)
                                                      : each);
  }
  KP_UNROLL for (size_t i = 0; i < vectors; i++, to += KP_LANES * element) {
    if (vectors < joined) vec_store_integers(to, lanes[i], element);
    if (vectors >= joined && i % joined == 0) vec_store_narrowed(to, lanes + i, element);
  }
}

KP_INLINE void round_values(x_form form, const float *from, size_t count, float inverse, char *to) {
  vec rounded[BLOCK_VECTORS];
  KP_UNROLL for (size_t i = 0; i < count / KP_LANES; i++) {
    rounded[i] = (vec_load(from + (i * KP_LANES)) * inverse) + rounder_of(form);
  }
  store_rounded(form, rounded, count, to);
}

/* `interleaved` rows take turns, 64 features at a time, and are then padded to that many. */
KP_INLINE void round_blocks(x_form form, const float *from, size_t depth, float inverse, char *to,
                            size_t interleaved) {
  for (; depth >= KP_ROTATED; depth -= KP_ROTATED, from += KP_ROTATED) {
    round_values(form, from, KP_ROTATED, inverse, to);
    to += interleaved * KP_ROTATED * bytes_of(form);
  }
  if (depth && interleaved > 1) memset(to, 0, KP_ROTATED * bytes_of(form));
  const size_t half = depth & (KP_ROTATED / 2);
  if (half) round_values(form, from, KP_ROTATED / 2, inverse, to);
  if (depth > half)
    round_values(form, from + half, KP_INTEGER_PANEL, inverse, to + (half * bytes_of(form)));
}

KP_INLINE void round_row(x_form form, const float *from, size_t depth, float inverse, char *to,
                         size_t interleaved) {
  round_blocks(form, from, depth, inverse, to, interleaved);
#ifdef KP_PAIRED_ROWS
  if (form == BYTES_WITH_NOTES) write_notes(to, depth);
#endif
}

/* Memory would idle while x is quantized, so each of the first rows fetches a few columns. */
enum { FETCHING_ROWS = 32, FETCHED_COLUMNS = 2 };

KP_INLINE void prefetch_first_strip(const kp_panels *w, size_t row) {
  if (!w->streams || row >= FETCHING_ROWS || row * FETCHED_COLUMNS >= w->columns) return;
  const size_t bytes = FETCHED_COLUMNS * w->column_bytes;
  for (size_t at = row * bytes; at < (row + 1) * bytes; at += KP_CACHE_LINE) {
    prefetch_to_l2((uintptr_t)w->data + at);
  }
}

/* Scratch holds a joined pixel, and two rows: one is rounded while the next one's scale is still on
 * its way. */
enum { QUANTIZING_BYTES = 3 * sizeof(float) };

KP_INLINE void quantize(const kp_staged_work *work, x_form form, size_t interleaved) {
  const kp_quantization *scheme = scheme_of(form);
  const size_t depth = work->w.depth, stride = kp_round_up(depth, KP_ROTATED);
  float *const scratch = work->scratch, inverses[2] = {0, 0};
  for (size_t row = 0; row <= work->x.count; row++) {
    if (row < work->x.count) {
      prefetch_first_strip(&work->w, row);
      const size_t index = row * work->x.x_stride;
      const float *x = work->x.pixels ? pixel_at(work->x.pixels, index, scratch + (2 * stride))
                                      : work->x.x + index;
      float *floats = scratch + (row % 2 * stride), *scale = &work->x.scales[row];
      const float peak = prepare_row(work, scheme, x, floats, scale);
      const bool is_usual = peak >= LEAST_PEAK && peak <= MOST_PEAK;
      inverses[row % 2] =
          1 / (is_usual ? *scale : prepare_odd_row(work, scheme, x, peak, floats, scale));
    }
    if (row == 0) continue;
    const size_t done = row - 1;
    round_row(form, scratch + (done % 2 * stride), depth, inverses[done % 2], work->x.at[done],
              interleaved);
  }
}
