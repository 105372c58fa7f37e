/* Quantizes a weight, in double precision so that no finite weight overflows on the way. */
#include "formats/integer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { PANEL = KP_INTEGER_PANEL };

/* Past this, a sum times its column's scale could leave float32's range. */
static const double MOST_WEIGHT = 0x1p80;

typedef double panel_row[PANEL];

/* One segment of a packed weight, and the plain one. */
typedef struct {
  const kp_quantization *scheme;
  kp_segments shape;
  char *bytes;
  size_t first, depth; /* its features, without the padding */
  size_t n;
  kp_strides by;
} segment;

static const kp_quantization *scheme_of(const kp_format *format) {
  return kp_precisions[format->precision].storage->scheme;
}

/* A rotated segment may end in a block of 16 or 32. That spreads a large feature over fewer others,
 * whose errors add up along k, so it is kept for where padding would cost the most. */
static size_t rotated_depth(size_t depth) {
  const size_t tail = depth % KP_ROTATED;
  if (depth <= 512 && tail <= 16) return depth;
  return depth <= 1024 && tail <= 32 ? kp_round_up(depth, 32) : kp_round_up(depth, KP_ROTATED);
}

static void segments(const kp_format *format, kp_segments *shape) {
  const kp_quantization *scheme = scheme_of(format);
  kp_cut_depth(format, shape);
  if (scheme->rotates) shape->depth = rotated_depth(shape->depth);
  const size_t scales = (shape->columns + shape->depth) * scheme->bytes;
  const size_t sums = scheme->has_sums ? shape->columns * sizeof(int32_t) : 0;
  shape->column_bytes = shape->depth * scheme->bytes;
  shape->mantissas = shape->columns * shape->column_bytes;
  shape->exponents = shape->mantissas + scales;
  shape->sums = shape->exponents + scales;
  shape->stride = kp_round_up(shape->sums + sums, KP_CACHE_LINE);
}

static segment segment_of(const kp_format *format, const void *packed, kp_strides by,
                          size_t index) {
  kp_segments shape;
  segments(format, &shape);
  const size_t first = kp_min(index * shape.depth, format->k);
  return (segment){.scheme = scheme_of(format),
                   .shape = shape,
                   .bytes = (char *)packed + (index * shape.stride),
                   .first = first,
                   .depth = kp_min(shape.depth, format->k - first),
                   .n = format->n,
                   .by = by};
}

static int get(const segment *s, size_t start, size_t index) {
  const char *part = s->bytes + start;
  return s->scheme->bytes == sizeof(int8_t) ? ((const int8_t *)part)[index]
                                            : ((const int16_t *)part)[index];
}

static void put(const segment *s, size_t start, size_t index, int value) {
  if (s->scheme->bytes == sizeof(int8_t)) {
    ((int8_t *)(s->bytes + start))[index] = (int8_t)value;
  } else {
    ((int16_t *)(s->bytes + start))[index] = (int16_t)value;
  }
}

/* Where a weight lies among the values of the panels. */
static size_t position(const segment *s, size_t row, size_t panel_start, size_t lane) {
  const size_t in_group = (4 / s->scheme->bytes) - 1;
  return (panel_start * s->shape.depth) + ((row & ~in_group) * PANEL) + (lane * (in_group + 1)) +
         (row & in_group);
}

static double get_scale(const segment *s, size_t index) {
  return ldexp(get(s, s->shape.mantissas, index), get(s, s->shape.exponents, index));
}

/* Stores the nearest scale that is no smaller in magnitude, as mantissa * 2^exponent: stock ops can
 * compute that, while few hosts can read bytes as a float. */
static double put_scale(const segment *s, size_t index, double scale) {
  const int bits = s->scheme->mantissa_bits;
  int exponent = 0;
  (void)frexp(scale, &exponent);
  exponent = exponent - bits < -126 ? -126 : exponent - bits;
  if (ceil(ldexp(fabs(scale), -exponent)) >= 1 << bits) exponent++;
  put(s, s->shape.mantissas, index, (int)copysign(ceil(ldexp(fabs(scale), -exponent)), scale));
  put(s, s->shape.exponents, index, exponent);
  return get_scale(s, index);
}

/* The rows that are rotated together with this one. */
static size_t block_size(size_t depth, size_t row) {
  return kp_min(KP_ROTATED, depth - (row / KP_ROTATED * KP_ROTATED));
}

/* Multiplies each block of rows by Sylvester's Hadamard matrix. */
static void rotate(panel_row *rows, size_t depth) {
  for (size_t block = 0; block < depth; block += KP_ROTATED) {
    const size_t size = block_size(depth, block);
    for (size_t apart = 1; apart < size; apart *= 2) {
      for (size_t row = block; row < block + size; row++) {
        if (row & apart) continue;
        double *restrict low = rows[row], *restrict high = rows[row + apart];
        for (size_t lane = 0; lane < PANEL; lane++) {
          const double a = low[lane], b = high[lane];
          low[lane] = a + b;
          high[lane] = a - b;
        }
      }
    }
  }
}

static int descending(const void *a, const void *b) {
  return (*(const double *)a < *(const double *)b) - (*(const double *)a > *(const double *)b);
}

static double random_sign(size_t feature) { return kp_scramble((uint32_t)feature) >> 31 ? -1 : 1; }

/* A feature whose weights are far smaller or larger than most probably makes up for that by its own
 * size, so x is multiplied by the ratio and the weights are divided. Doing so for every feature
 * would triple BERT's error. Gives what to multiply each row by; false if a weight is too large. */
static bool put_factors(const segment *s, const float *w, double *inverses, double *sorted) {
  size_t used = 0;
  for (size_t row = 0; row < s->depth; row++) {
    double squares = 0;
    for (size_t column = 0; column < s->n; column++) {
      const double value = w[kp_offset(s->by, s->first + row, column)];
      if (!(fabs(value) < MOST_WEIGHT)) return false;
      squares += value * value;
    }
    inverses[row] = sqrt(squares);
    if (squares > 0) sorted[used++] = inverses[row];
  }
  qsort(sorted, used, sizeof *sorted, descending);
  for (size_t row = 0; row < s->depth; row++) {
    double factor = 0;
    if (inverses[row] > 0) factor = fmin(fmax(inverses[row] / sorted[used / 10], 0x1p-60), 0x1p60);
    if (factor >= 0.25 && factor <= 8) factor = 1;
    /* Rotating makes values larger by the root of the block's size, which a short one makes up for.
     */
    const double size = s->scheme->rotates ? (double)block_size(s->shape.depth, row) : 1;
    if (size > 1) factor *= random_sign(row) * sqrt(KP_ROTATED / size);
    factor = put_scale(s, s->shape.columns + row, factor);
    inverses[row] = factor != 0 ? 1 / (size * factor) : 0;
  }
  return true;
}

static void put_panel(const segment *s, size_t start, panel_row *rows) {
  const kp_quantization *scheme = s->scheme;
  panel_row peaks = {0}, squares = {0}, inverses;
  for (size_t row = 0; row < s->shape.depth; row++) {
    for (size_t lane = 0; lane < PANEL; lane++) {
      const double size = fabs(rows[row][lane]);
      peaks[lane] = size > peaks[lane] ? size : peaks[lane];
      squares[lane] += size * size;
    }
  }
  for (size_t lane = 0; lane < PANEL; lane++) {
    const double by_norm = scheme->norm ? sqrt(squares[lane]) / scheme->norm : 0;
    const double scale = put_scale(s, start + lane, fmax(peaks[lane] / scheme->peak, by_norm));
    inverses[lane] = scale > 0 ? 1 / scale : 0;
  }
  int32_t sums[PANEL] = {0};
  for (size_t row = 0; row < s->shape.depth; row++) {
    for (size_t lane = 0; lane < PANEL; lane++) {
      const double rounder = 0x1.8p52; /* adding it leaves no bits for a fraction */
      const int value = (int)(((rows[row][lane] * inverses[lane]) + rounder) - rounder);
      put(s, 0, position(s, row, start, lane), value);
      sums[lane] += value;
    }
  }
  if (scheme->has_sums)
    memcpy(s->bytes + s->shape.sums + (start * sizeof *sums), sums, sizeof sums);
}

static bool pack_segment(const segment *s, const float *w, panel_row *rows, double *inverses) {
  memset(s->bytes + s->shape.mantissas, 0, s->shape.stride - s->shape.mantissas);
  if (!put_factors(s, w, inverses, rows[0])) return false;
  for (size_t start = 0; start < s->n; start += PANEL) {
    const size_t width = kp_min(PANEL, s->n - start);
    memset(rows, 0, s->shape.depth * sizeof *rows);
    for (size_t row = 0; row < s->depth; row++) {
      for (size_t lane = 0; lane < width; lane++) {
        rows[row][lane] = w[kp_offset(s->by, s->first + row, start + lane)] * inverses[row];
      }
    }
    if (s->scheme->rotates) rotate(rows, s->shape.depth);
    put_panel(s, start, rows);
  }
  return true;
}

static kp_status pack(const kp_format *format, const float *w, kp_strides by, void *packed) {
  kp_segments shape;
  segments(format, &shape);
  panel_row *rows = calloc(shape.depth + (shape.depth / PANEL) + 1, sizeof *rows);
  if (!rows) return KP_NO_MEMORY;
  bool fits = true;
  for (size_t index = 0; fits && index < shape.count; index++) {
    const segment s = segment_of(format, packed, by, index);
    fits = pack_segment(&s, w, rows, (double *)(rows + shape.depth));
  }
  free(rows);
  return fits ? KP_OK : KP_OUT_OF_RANGE;
}

/* Up to KP_ROTATED features from `first` on, of one panel. */
static void unpack_block(const segment *s, size_t first, size_t start, const double *factors,
                         float *w) {
  panel_row rows[KP_ROTATED], scales;
  const size_t depth = kp_min(KP_ROTATED, s->shape.depth - first);
  for (size_t lane = 0; lane < PANEL; lane++) scales[lane] = get_scale(s, start + lane);
  for (size_t row = 0; row < depth; row++) {
    for (size_t lane = 0; lane < PANEL; lane++) {
      rows[row][lane] = get(s, 0, position(s, first + row, start, lane)) * scales[lane];
    }
  }
  if (s->scheme->rotates) rotate(rows, depth);
  for (size_t row = 0; row < kp_min(depth, s->depth - first); row++) {
    for (size_t lane = 0; lane < kp_min(PANEL, s->n - start); lane++) {
      w[kp_offset(s->by, s->first + first + row, start + lane)] =
          (float)(rows[row][lane] * factors[row]);
    }
  }
}

static void unpack(const kp_format *format, const void *packed, float *w, kp_strides by) {
  kp_segments shape;
  segments(format, &shape);
  for (size_t index = 0; index < shape.count && format->n; index++) {
    const segment s = segment_of(format, packed, by, index);
    for (size_t first = 0; first < s.depth; first += KP_ROTATED) {
      double factors[KP_ROTATED] = {0};
      for (size_t row = 0; row < kp_min(KP_ROTATED, s.depth - first); row++) {
        factors[row] = get_scale(&s, s.shape.columns + first + row);
      }
      for (size_t start = 0; start < s.n; start += PANEL)
        unpack_block(&s, first, start, factors, w);
    }
  }
}

/* A size that overflows is given as the largest. */
static size_t values(const kp_format *format) {
  if (format->k > KP_MOST_VALUES / 64 || format->n > KP_MOST_VALUES / 64) return SIZE_MAX;
  kp_segments shape;
  segments(format, &shape);
  return kp_div(shape.count * shape.stride, scheme_of(format)->bytes);
}

const kp_storage kp_int8_panels = {KP_SINT8, &KP_INT8_SCHEME, values, pack, unpack, segments};
const kp_storage kp_int16_panels = {KP_SINT16, &KP_INT16_SCHEME, values, pack, unpack, segments};
