/* int8 on vpmaddubsw, for x86 CPUs with no dot product of bytes. It multiplies unsigned bytes, here
 * the weights plus 128, by signed ones, and adds each pair of products in 16 bits. Staging has
 * moved the values that would saturate to the row's notes, so the sums are exact.
 *
 * It follows broadcast.inc, and needs
 *   KP_PAIRED_ROWS            the tile's height
 *   vec_dot_pairs(sum, w, x)  sum + both pairs of products, in each lane */

KP_INLINE void pairs_round(int rows, int vectors, integer_sums sums, position at) {
  KP_UNROLL for (int step = 0; step < STEPS; step++) {
    vec_bits w[MOST_VECTORS];
    KP_UNROLL for (int j = 0; j < vectors; j++) {
      w[j] = (vec_bits)vec_load(weights_at(at, step, j)) ^ 0x80808080U;
    }
    KP_UNROLL for (int i = 0; i < rows; i++) {
      const vec_bits x = (vec_bits)vec_load_all(row_at(at, i) + (4 * (size_t)step));
      KP_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = vec_dot_pairs(sums[i][j], w[j], x);
    }
  }
}

/* `at` is past the last round, so each row's notes lie there. */
KP_INLINE void add_notes(int rows, int vectors, integer_sums sums, position at) {
  const size_t back = at.offset * KP_INTEGER_PANEL;
  KP_UNROLL for (int i = 0; i < rows; i++) {
    const row_notes *notes = (const row_notes *)row_at(at, i);
    KP_UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += (vec_bits)vec_load_all(&notes->start);
    for (const uint32_t *entry = notes->entries, *end = entry + notes->count; entry < end;
         entry++) {
      const vec_bits x = vec_odd_bytes(vec_load_all(entry));
      KP_UNROLL for (int j = 0; j < vectors; j++) {
        const char *w = weights_at(at, 0, j) - back + (step_of(*entry) * KP_CACHE_LINE);
        sums[i][j] = vec_dot_shorts(sums[i][j], x, vec_odd_bytes(vec_load(w)));
      }
    }
  }
}

#undef KP_ROWS
#define KP_ROWS KP_PAIRED_ROWS
#define KP_TILE KP_JOIN(kp_int8_pairs_, KP_SUFFIX)
#define KP_X_FORM BYTES_WITH_NOTES
#define KP_ROUND pairs_round
#define KP_AFTER_ROUNDS add_notes
#include "kernels/integer/tile.inc"
