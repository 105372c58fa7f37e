/* Products of words on vectors. The including file says which dot products it has: KP_HAS_BYTE_DOT,
 * KP_HAS_SHORT_DOT or KP_HAS_BFLOAT_DOT. */

_Static_assert(KP_TILE_ROWS <= KP_SPARE_ROWS, "a product's last rows must have room");

/* Queries are signed, and weights are not. x86 multiplies bytes of unlike kinds, and Arm those of
 * the same kind. So one of K and V is stored 128 too large, which the sums start by taking off. */
KP_INLINE bool has_unsigned_rows(stage which) {
#ifdef __aarch64__
  return which == MIX;
#else
  return which == SCORES;
#endif
}

/* `row` is a word of K or V in every lane. */
KP_INLINE vec_bits dot(number type, stage which, vec_bits sum, vec_bits row, vec_bits lanes) {
  (void)which;
#if defined(KP_HAS_BYTE_DOT) && defined(__aarch64__)
  if (type == BYTES && which == MIX)
    return (vec_bits)vdotq_u32((uint32x4_t)sum, (uint8x16_t)lanes, (uint8x16_t)row);
  if (type == BYTES) return (vec_bits)vdotq_s32((int32x4_t)sum, (int8x16_t)lanes, (int8x16_t)row);
#elif defined(KP_HAS_BYTE_DOT)
  if (type == BYTES) {
    return which == MIX ? vec_dot_bytes(sum, lanes, row) : vec_dot_bytes(sum, row, lanes);
  }
#endif
#ifdef KP_HAS_SHORT_DOT
  if (type == SHORTS) return vec_dot_shorts(sum, row, lanes);
#endif
#ifdef KP_HAS_BFLOAT_DOT
  if (type == BFLOATS) return (vec_bits)vec_dot_bf16((vec)row, (vec)lanes, (vec)sum);
#endif
  return sum;
}

KP_INLINE void multiply_word_rows(number type, stage which, int vectors, word_product p,
                                  size_t first, const vec_bits *starts) {
  const size_t width = (size_t)vectors * KP_LANES;
  vec_bits sums[KP_TILE_ROWS][KP_TILE_VECTORS];
  KP_UNROLL for (int r = 0; r < KP_TILE_ROWS; r++) {
    KP_UNROLL for (int v = 0; v < vectors; v++) sums[r][v] = starts[v];
  }
  const uint32_t *left = p.left + first, *right = p.right, *end = right + (p.steps * width);
  do {
    vec_bits lanes[KP_TILE_VECTORS];
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      lanes[v] = (vec_bits)vec_load(right + ((size_t)v * KP_LANES));
    }
    KP_UNROLL for (int r = 0; r < KP_TILE_ROWS; r++) {
      const vec_bits word = (vec_bits)vec_load_all(left + r);
      KP_UNROLL for (int v = 0; v < vectors; v++) {
        sums[r][v] = dot(type, which, sums[r][v], word, lanes[v]);
      }
    }
    left += p.step_stride;
    right += width;
  } while (right != end);
  KP_UNROLL for (int v = 0; v < vectors; v++) {
    const size_t lane = (size_t)v * KP_LANES;
    const vec scale = vec_load(p.lane_scales + lane);
    const vec decay = which == MIX ? vec_load(p.decay + lane) : scale;
    KP_UNROLL for (int r = 0; r < KP_TILE_ROWS; r++) {
      write_sum(type, which, p, first + r, p.result + ((first + r) * width) + lane, sums[r][v],
                scale, decay);
    }
  }
}

KP_INLINE void multiply_words(number type, stage which, int vectors, word_product p) {
  vec_bits starts[KP_TILE_VECTORS] = {0};
  if (type == BYTES && has_unsigned_rows(which)) {
    for (size_t step = 0; step < p.steps; step++) {
      KP_UNROLL for (int v = 0; v < vectors; v++) {
        const vec lanes = vec_load(p.right + (((step * vectors) + v) * KP_LANES));
        starts[v] = dot(type, which, starts[v], (vec_bits){0} + PLUS_128, (vec_bits)lanes);
      }
    }
    KP_UNROLL for (int v = 0; v < vectors; v++) starts[v] = -starts[v];
  }
  for (size_t row = 0; row < p.rows; row += KP_TILE_ROWS) {
    if (p.upcoming->pace) prefetch_some(p.upcoming);
    multiply_word_rows(type, which, vectors, p, row, starts);
  }
}
