/* One step of a formula, on arrays. */
#include <math.h>

/* x less its nearest multiple of pi lies within pi / 2 of zero, where a short series will do. Pi
 * comes in three parts, which keeps that difference accurate up to MOST_SINE_ARGUMENT. */
KP_INLINE vec sine(vec x) {
  static const float series[] = {-2.38466921e-8F, 2.75226189e-6F, -1.98408049e-4F, 8.33333047e-3F,
                                 -0.166666666F};
  const float to_integer = 0x1.8p23F; /* adding it rounds, and leaves the parity in the last bit */
  const vec shifted = vec_fma(x, vec_all(0.318309886F), vec_all(to_integer));
  const vec turns = shifted - to_integer;
  vec r = vec_fused_fma(turns, vec_all(-3.14159274F), x);
  r = vec_fused_fma(turns, vec_all(8.74227766e-8F), r);
  r = vec_fused_fma(turns, vec_all(3.43024902e-15F), r);
  const vec square = r * r, y = vec_fma(r * square, polynomial(square, series, 5), r);
  return (vec)((vec_bits)y ^ ((vec_bits)shifted << 31));
}

/* The steps between two reads of an input would leave the CPU's own prefetcher idle. */
KP_INLINE void prefetch_next_block(const float *at) {
  prefetch_to_l1((uintptr_t)at + (KP_FORMULA_BLOCK * sizeof *at));
}

#define MOST_SINE_ARGUMENT 1e5F

static void sines(const float *x, size_t count, float *y) {
  vec_mask is_far = {0};
  for (size_t i = 0; i < count; i += KP_LANES) {
    const vec value = vec_load_some(x + i, count - i);
    is_far |= vec_abs(value) > MOST_SINE_ARGUMENT;
    vec_store_some(y + i, sine(value), count - i);
  }
  if (vec_sum(vec_select(is_far, vec_all(1), vec_all(0))) == 0) return;
  for (size_t i = 0; i < count; i++) {
    if (fabsf(x[i]) > MOST_SINE_ARGUMENT) y[i] = sinf(x[i]);
  }
}

KP_INLINE vec calculated(unsigned kind, kp_nonlinearity f, vec a, vec b) {
  switch (kind) {
    case KP_ADD:
      return a + b;
    case KP_SUBTRACT:
      return a - b;
    case KP_MULTIPLY:
      return a * b;
    case KP_DIVIDE:
      return a / b;
    case KP_PRELU:
      return vec_select(a > 0, a, a * b);
    default:
      return any_activated(kind, f, a);
  }
}

KP_INLINE void calculate_all(unsigned kind, kp_nonlinearity f, const float *a, const float *b,
                             size_t count, float *y) {
  size_t i = 0;
  for (; i + KP_LANES <= count; i += KP_LANES) {
    prefetch_next_block(a + i);
    if (kind >= KP_ADD) prefetch_next_block(b + i);
    prefetch_next_block(y + i);
    vec_store(y + i, calculated(kind, f, vec_load(a + i), vec_load(b + i)));
  }
  if (i < count) {
    const vec last_a = vec_load_first(a + i, count - i), last_b = vec_load_first(b + i, count - i);
    vec_store_first(y + i, calculated(kind, f, last_a, last_b), count - i);
  }
}

static void calculate(kp_nonlinearity function, const float *a, const float *b, size_t count,
                      float *y) {
  if (function.kind == KP_SINE) sines(a, count, y);
  KP_UNROLL for (unsigned kind = KP_RELU; kind < KP_FUNCTIONS; kind++) {
    if (function.kind == kind && kind != KP_SINE) {
      calculate_all(kind, function, a, b, count, y);
    }
  }
}

static void stretch(kp_stretched from, size_t rows, size_t columns, float *y) {
  for (size_t row = 0; row < rows; row++, y += columns) {
    const float *x = from.x + (row * from.row_step);
    for (size_t i = 0; i < columns; i += KP_LANES) {
      const vec values = from.column_step ? vec_load_some(x + i, columns - i) : vec_load_all(x);
      vec_store_some(y + i, values, columns - i);
    }
  }
}
