/* Passes over x and y. Weights are never staged. */

KP_INLINE size_t whole_vectors(size_t count) {
  return (count + KP_LANES - 1) / KP_LANES * KP_LANES;
}

static void transpose(const float *from, size_t from_stride, size_t rows, size_t columns, float *to,
                      size_t to_stride, const float *addend) {
  const size_t full_rows = rows - (rows % KP_LANES), full_columns = columns - (columns % KP_LANES);
  for (size_t column = 0; column < full_columns; column += KP_LANES) {
    for (size_t row = 0; row < full_rows; row += KP_LANES) {
      vec square[KP_LANES];
      KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
        square[i] = vec_load(from + ((row + i) * from_stride) + column);
      }
      vec_transpose(square, 1);
      KP_UNROLL for (size_t i = 0; i < KP_LANES; i++) {
        size_t at = ((column + i) * to_stride) + row;
        vec_store(to + at, addend ? square[i] + vec_load(addend + at) : square[i]);
      }
    }
  }
  for (size_t row = 0; row < rows; row++) {
    for (size_t column = row < full_rows ? full_columns : 0; column < columns; column++) {
      size_t at = (column * to_stride) + row;
      float value = from[(row * from_stride) + column];
      to[at] = addend ? value + addend[at] : value;
    }
  }
}

static float sum_squares(const float *values, size_t count) {
  vec sums[UNROLL] = {{0}};
  size_t i = 0;
  for (; i + ((size_t)UNROLL * KP_LANES) <= count; i += (size_t)UNROLL * KP_LANES) {
    KP_UNROLL for (size_t u = 0; u < UNROLL; u++) {
      vec value = vec_load(values + i + (u * KP_LANES));
      sums[u] = vec_fma(value, value, sums[u]);
    }
  }
  for (; i < count; i += KP_LANES) {
    vec value = load_some(values + i, count - i);
    sums[0] = vec_fma(value, value, sums[0]);
  }
  return vec_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

#ifdef KP_WINOGRAD_ROWS
#define KP_PLACE_IN_STEP(i, first) (((first) + (i)) % 3)

/* Scales each row to the weights' size, and sums its x0 * x1. */
static size_t stage_winograd(const kp_staging *staging) {
  const kp_staging from = *staging;
  const size_t stride = whole_vectors(from.depth), paired = from.depth - (from.depth % 3);
  const size_t round = 3 * (size_t)KP_LANES;
  for (size_t i = 0; i < from.rows; i++) {
    const float *x = from.x + (i * from.x_stride), scale = from.row_terms[i].scale;
    float *to = (float *)from.staged + (i * stride);
    vec sums[3] = {{0}};
    size_t k = 0;
    for (; k + round < from.depth; k += round) {
      KP_UNROLL for (size_t u = 0; u < 3; u++) {
        size_t at = k + (u * KP_LANES);
        vec scaled = vec_load(x + at) * scale;
        vec_store(to + at, scaled);
        sums[u] = vec_fma(scaled, vec_load(x + at + 1), sums[u]);
      }
    }
    vec pairs = {0};
    KP_UNROLL for (int u = 0; u < 3; u++) {
      vec_mask place = {KP_EACH_LANE(KP_PLACE_IN_STEP, u * KP_LANES)};
      pairs += vec_select(place == 0, sums[u], vec_all(0));
    }
    float term = vec_sum(pairs);
    for (size_t at = k; at < from.depth; at += KP_LANES) {
      vec_store(to + at, load_some(x + at, from.depth - at) * scale);
    }
    for (; k < paired; k += 3) term += x[k] * scale * x[k + 1];
    from.row_terms[i].term = term * scale;
  }
  return stride * sizeof(float);
}
#endif

#ifdef KP_HAS_BF16_DOT
/* Rounds x to bfloat16, ties to even. */
static size_t stage_bf16(const kp_staging *staging) {
  typedef uint16_t halves __attribute__((vector_size(2 * KP_LANES)));
  const kp_staging from = *staging;
  const size_t stride = whole_vectors(from.depth);
  for (size_t i = 0; i < from.rows; i++) {
    for (size_t k = 0; k < from.depth; k += KP_LANES) {
      vec x = load_some(from.x + (i * from.x_stride) + k, from.depth - k);
      vec_bits bits = (vec_bits)x, rounded = bits + 0x7fff + ((bits >> 16) & 1);
      bits = (vec_bits)vec_select(x != x, (vec)(bits | 0x400000), (vec)rounded);
      halves narrow = __builtin_convertvector(bits >> 16, halves);
      memcpy((uint16_t *)from.staged + (i * stride) + k, &narrow, sizeof narrow);
    }
  }
  return stride * sizeof(uint16_t);
}
#endif
