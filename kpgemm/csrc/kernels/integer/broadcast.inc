/* Rounds that broadcast four bytes of x, for instruction sets that give
 *   vec_dot_shorts(sum, x, w)   sum + x0 w0 + x1 w1 in each lane
 *   vec_dot_bytes(sum, x, w)    the same of four unsigned bytes of x, if KP_HAS_BYTE_DOT */

typedef enum { WHOLE_SHORTS, WHOLE_BYTES, EVEN_BYTES, ODD_BYTES } weight_part;

KP_INLINE vec_bits load_part(weight_part part, const char *from) {
  const vec w = vec_load(from);
  if (part == EVEN_BYTES) return vec_even_bytes(w);
  return part == ODD_BYTES ? vec_odd_bytes(w) : (vec_bits)w;
}

KP_INLINE void multiply_step(weight_part part, int rows, int vectors, integer_sums sums,
                             position at, int step, size_t x_offset) {
  vec_bits w[MOST_VECTORS];
  KP_UNROLL for (int j = 0; j < vectors; j++) w[j] = load_part(part, weights_at(at, step, j));
  KP_UNROLL for (int i = 0; i < rows; i++) {
    const vec_bits x = (vec_bits)vec_load_all(row_at(at, i) + x_offset);
    KP_UNROLL for (int j = 0; j < vectors; j++) {
#ifdef KP_HAS_BYTE_DOT
      if (part == WHOLE_BYTES) sums[i][j] = vec_dot_bytes(sums[i][j], x, w[j]);
#endif
      if (part != WHOLE_BYTES) sums[i][j] = vec_dot_shorts(sums[i][j], x, w[j]);
    }
  }
}

KP_INLINE void shorts_round(int rows, int vectors, integer_sums sums, position at) {
  KP_UNROLL for (int step = 0; step < STEPS; step++) {
    multiply_step(WHOLE_SHORTS, rows, vectors, sums, at, step, 4 * (size_t)step);
  }
}

/* Without a dot product of bytes they are widened, since vpmaddubsw would saturate. */
KP_INLINE void bytes_round(int rows, int vectors, integer_sums sums, position at) {
  KP_UNROLL for (int step = 0; step < STEPS; step++) {
#ifdef KP_HAS_BYTE_DOT
    multiply_step(WHOLE_BYTES, rows, vectors, sums, at, step, 4 * (size_t)step);
#else
    multiply_step(EVEN_BYTES, rows, vectors, sums, at, step, 8 * (size_t)step);
    multiply_step(ODD_BYTES, rows, vectors, sums, at, step, (8 * (size_t)step) + 4);
#endif
  }
}

#define KP_TILE KP_JOIN(kp_int8_, KP_SUFFIX)
#ifdef KP_HAS_BYTE_DOT
#define KP_X_FORM BYTES_PLUS_128
#else
#define KP_X_FORM EVEN_THEN_ODD_BYTES
#endif
#define KP_ROUND bytes_round
#include "kernels/integer/tile.inc"

#define KP_TILE KP_JOIN(kp_int16_, KP_SUFFIX)
#define KP_X_FORM SHORTS
#define KP_ROUND shorts_round
#include "kernels/integer/tile.inc"
