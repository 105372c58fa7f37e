/* The steps that change scores, and the softmax. */
#include "kernels/attention/weights.inc"

KP_INLINE void soften_vectors(float *scores, size_t keys, kp_running_softmax softmax, int vectors) {
  const size_t width = (size_t)vectors * KP_LANES;
  vec peaks[KP_TILE_VECTORS], totals[KP_TILE_VECTORS] = {0};
  find_peaks(scores, keys, softmax, vectors, peaks);
  for (float *row = scores; row < scores + (keys * width); row += width) {
    KP_UNROLL for (int v = 0; v < vectors; v++) {
      float *at = row + ((size_t)v * KP_LANES);
      const vec weight = quick_exp(vec_load(at) - peaks[v], WEIGHT_GAIN, FINE);
      vec_store(at, weight);
      totals[v] += weight;
    }
  }
  advance_softmax(softmax, vectors, peaks, totals);
}

static void soften(float *scores, size_t keys, size_t width, kp_running_softmax softmax) {
  KP_UNROLL for (int vectors = 1; vectors <= KP_TILE_VECTORS; vectors++) {
    if (width == (size_t)vectors * KP_LANES) soften_vectors(scores, keys, softmax, vectors);
  }
}

KP_INLINE vec stepped(kp_step_kind kind, bool adds, vec value, const float *operand, vec scores) {
  switch (kind) {
    case KP_STEP_BIAS:
      return scores + vec_load(operand);
    case KP_STEP_TIMES:
      return scores * value;
    case KP_STEP_FLOOR:
      return vec_at_least(scores, value);
    case KP_STEP_CEILING:
      return vec_at_most(scores, value);
    case KP_STEP_CAP:
      return hyperbolic_tangent(scores / value) * value;
    default:
      return vec_select(vec_load(operand) != 0, adds ? scores + value : value, scores);
  }
}

KP_INLINE void apply_kind(kp_step_kind kind, kp_score_step step, const float *operand,
                          float *scores, size_t count) {
  const vec value = vec_all(step.value);
  for (size_t i = 0; i < count; i += KP_LANES) {
    vec_store(scores + i, stepped(kind, step.adds, value, operand + i, vec_load(scores + i)));
  }
}

/* Unrolling gives each kind a loop of its own. Those that hide scores are all alike here. */
static void apply(const kp_score_step *step, const float *operand, float *scores, size_t count) {
  const bool hides = step->kind >= KP_STEP_KEEP && step->kind <= KP_STEP_CAUSAL_END;
  if (hides) apply_kind(KP_STEP_KEEP, *step, operand, scores, count);
  if (step->kind == KP_STEP_BIAS) apply_kind(KP_STEP_BIAS, *step, operand, scores, count);
  KP_UNROLL for (unsigned kind = KP_STEP_TIMES; kind < KP_STEP_KINDS; kind++) {
    if (step->kind == kind) apply_kind((kp_step_kind)kind, *step, operand, scores, count);
  }
}

static void mark_hidden(const uint8_t *mask, size_t count, bool hiding, float *to) {
  typedef uint8_t bytes __attribute__((vector_size(KP_LANES), aligned(1), may_alias));
  const vec if_true = vec_all(hiding ? 1 : 0), if_false = 1 - if_true;
  size_t i = 0;
  for (; i + KP_LANES <= count; i += KP_LANES) {
    const vec_mask values = __builtin_convertvector(*(const bytes *)(mask + i), vec_mask);
    vec_store(to + i, vec_select(values != 0, if_true, if_false));
  }
  for (; i < count; i++) to[i] = (mask[i] != 0) == hiding ? 1 : 0;
}

KP_INLINE float largest_lane(vec values) {
  KP_UNROLL for (int size = 1; size < KP_LANES; size *= 2) {
    vec other = values;
    vec_exchange(&values, &other, size);
    values = vec_at_least(values, other);
  }
  return values[0];
}

static kp_extent extent(kp_rows values) {
  const vec_mask in_tail =
      (vec_mask){KP_EACH_LANE(KP_GROUP_OF, 1)} < (int32_t)(values.columns % KP_LANES);
  vec least = vec_all(values.data[0]), most = least;
  vec_bits signs = {0};
  for (size_t row = 0; row < values.rows; row++) {
    const float *from = values.data + (row * values.stride);
    for (size_t i = 0; i < values.columns; i += KP_LANES) {
      const vec next =
          i + KP_LANES <= values.columns
              ? vec_load(from + i)
              : vec_select(in_tail, vec_load_first(from + i, values.columns - i), vec_all(from[0]));
      least = vec_at_most(least, next);
      most = vec_at_least(most, next);
      signs |= 0x7f800000U - (vec_bits)vec_abs(next); /* only a NaN's bits exceed infinity's */
    }
  }
  if (vec_sum(__builtin_convertvector((vec_mask)(signs >> 31), vec)) != 0) {
    return (kp_extent){NAN, NAN};
  }
  return (kp_extent){-largest_lane(-least), largest_lane(most)};
}
