/* One query against all the keys. */

KP_INLINE vec score_keys(const float *keys, size_t stride, size_t count, const float *query,
                         float scale, size_t size) {
  vec sums[KP_LANES] = {0};
  size_t i = 0;
  for (; i + KP_LANES <= size; i += KP_LANES) {
    const vec part = vec_load(query + i) * scale;
    KP_UNROLL for (size_t key = 0; key < KP_LANES; key++) {
      if (key < count) sums[key] = vec_fma(part, vec_load(keys + (key * stride) + i), sums[key]);
    }
  }
  if (i < size) {
    const vec part = vec_load_first(query + i, size - i) * scale;
    KP_UNROLL for (size_t key = 0; key < KP_LANES; key++) {
      if (key < count) {
        sums[key] = vec_fma(part, vec_load_first(keys + (key * stride) + i, size - i), sums[key]);
      }
    }
  }
  return vec_add_groups(sums, KP_LANES, 1);
}

static void score_one(kp_rows keys, const float *query, float scale, float *scores) {
  for (size_t key = 0; key < keys.rows; key += KP_LANES) {
    const float *first = keys.data + (key * keys.stride);
    vec_store(scores + key,
              key + KP_LANES <= keys.rows
                  ? score_keys(first, keys.stride, KP_LANES, query, scale, keys.columns)
                  : score_keys(first, keys.stride, keys.rows - key, query, scale, keys.columns));
  }
}

static float soften_one(float *scores, size_t keys) {
  for (size_t i = keys; i % KP_LANES; i++) scores[i] = -INFINITY;
  vec peaks = vec_all(-FLT_MAX), totals = vec_all(0);
  for (size_t i = 0; i < keys; i += KP_LANES) peaks = vec_at_least(peaks, vec_load(scores + i));
  const float peak = largest_lane(peaks);
  for (size_t i = 0; i < keys; i += KP_LANES) {
    const vec weights = quick_exp(vec_load(scores + i) - peak, WEIGHT_GAIN, FINE);
    vec_store(scores + i, weights);
    totals += weights;
  }
  return vec_sum(totals);
}

enum { MIX_VECTORS = 4 };

/* `columns` is a lane count for the last vector, or more. */
KP_INLINE void mix_columns(kp_rows values, size_t first, const float *weights, float factor,
                           float *to, int vectors, size_t columns) {
  vec sums[MIX_VECTORS] = {0};
  const float *row = values.data + first;
  for (size_t key = 0; key < values.rows; key++, row += values.stride) {
    const vec weight = vec_load_all(weights + key);
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      sums[v] = vec_fma(weight, vec_load_some(row + ((size_t)v * KP_LANES), columns), sums[v]);
    }
  }
  KP_UNROLL for (int v = 0; v < vectors; v++) {
    vec_store_some(to + first + ((size_t)v * KP_LANES), sums[v] * factor, columns);
  }
}

static void mix_one(kp_rows values, const float *weights, float factor, float *to) {
  const size_t most = (size_t)MIX_VECTORS * KP_LANES;
  size_t i = 0;
  for (; i + most <= values.columns; i += most) {
    mix_columns(values, i, weights, factor, to, MIX_VECTORS, KP_LANES);
  }
  for (; i + (most / 2) <= values.columns; i += most / 2) {
    mix_columns(values, i, weights, factor, to, MIX_VECTORS / 2, KP_LANES);
  }
  for (; i < values.columns; i += KP_LANES) {
    mix_columns(values, i, weights, factor, to, 1, values.columns - i);
  }
}
