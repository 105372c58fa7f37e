/* Each activation is built on exp of a number that is never positive, so nothing overflows.
 * exp magnifies its argument's rounding error, so an argument that is computed comes in two parts.
 * The coefficients are minimax fits for relative error. */

typedef struct {
  vec high, low;
} two_part;

/* exp = scale * (1 + excess). The scale is 0 below the normal range: subnormals slow some CPUs. */
typedef struct {
  vec scale, excess;
} exponential;

KP_INLINE vec polynomial(vec x, const float *coefficients, int count) {
  vec sum = vec_all(coefficients[0]);
  KP_UNROLL for (int i = 1; i < count; i++) sum = vec_fma(sum, x, vec_all(coefficients[i]));
  return sum;
}

KP_INLINE two_part exact_product(vec a, vec b) {
  vec high = a * b;
  return (two_part){high, vec_fused_fma(a, b, -high)};
}

KP_INLINE exponential split_exp(vec high, const vec *low) {
  static const float tail[] = {0.00138715305F, 0.00836627837F, 0.0416674279F, 0.166665465F,
                               0.49999997F};
  const float to_exponent = 0x1.8p23F + 127; /* adding it rounds, and leaves the exponent's bits */
  high = vec_at_least(high, vec_all(-88));
  vec shifted = vec_fma(high, vec_all(1.44269504F), vec_all(to_exponent));
  vec n = shifted - to_exponent, r = vec_fused_fma(n, vec_all(-0.693147182F), high);
  const vec ln2_low = vec_all(1.90465432e-9F);
  r = low ? r + vec_fma(n, ln2_low, *low) : vec_fma(n, ln2_low, r);
  return (exponential){(vec)((vec_bits)shifted << 23), vec_fma(r * r, polynomial(r, tail, 5), r)};
}

KP_INLINE vec exp_of(vec high, const vec *low) {
  exponential e = split_exp(high, low);
  return vec_fma(e.scale, e.excess, e.scale);
}

/* The logistic function of a number with the sign of x, from exp of minus its size. */
KP_INLINE vec logistic(vec x, vec e) { return vec_select(x < 0, e, vec_all(1)) / (1 + e); }

KP_INLINE vec sigmoid(vec x) { return logistic(x, exp_of(-vec_abs(x), NULL)); }

KP_INLINE vec hyperbolic_tangent(vec x) {
  exponential e = split_exp(vec_abs(x) * -2, NULL);
  vec less_one = vec_fma(e.scale, e.excess, e.scale - 1);
  return (vec)((vec_bits)vec_abs(less_one / (less_one + 2)) | ((vec_bits)x & 0x80000000U));
}

/* The normal distribution's tail beyond a is exp(-a^2 / 2) t P(t), with t = 3 / (3 + a). */
KP_INLINE vec gelu(vec x) {
  static const float p[] = {-0.0232260283F, 0.131789729F,   -0.275695592F,
                            0.22385855F,    -0.0566448756F, 0.121257111F,
                            0.112089798F,   0.133618876F,   0.132952452F};
  /* The tail is 0 at 14. Just short of that it is subnormal, which slows the next product. */
  vec a = vec_select(vec_abs(x) > 12.7F, vec_all(14), vec_abs(x)), t = 3 / (3 + a);
  two_part power = exact_product(a * -0.5F, a);
  vec tail = (polynomial(t, p, 9) * t) * exp_of(power.high, &power.low);
  return x * vec_select(x < 0, tail, 1 - tail);
}

/* 0.5 (1 + tanh u) is the logistic function of 2u = x (linear + cubic x^2). */
KP_INLINE vec gelu_tanh(vec x) {
  /* `linear` has so few bits that taking it from the factor is exact. */
  const two_part linear = {vec_all(1.59576416015625F), vec_all(4.96144948e-6F)};
  const two_part cubic = {vec_all(0.0713548139F), vec_all(2.3988324e-9F)};
  vec a = vec_at_least(-vec_abs(x), vec_all(-11));
  two_part square = exact_product(a, a);
  vec factor = vec_fused_fma(cubic.high, square.high, linear.high);
  vec error = vec_fused_fma(cubic.high, square.high, linear.high - factor) +
              vec_fma(cubic.high, square.low, vec_fma(cubic.low, square.high, linear.low));
  two_part power = exact_product(a, factor);
  power.low = vec_fma(a, error, power.low);
  return x * logistic(x, exp_of(power.high, &power.low));
}

KP_INLINE vec activated(kp_activation activation, vec x) {
  switch (activation) {
    case KP_RELU:
      return vec_at_least(x, vec_all(0));
    case KP_GELU:
      return gelu(x);
    case KP_GELU_TANH:
      return gelu_tanh(x);
    case KP_SIGMOID:
      return sigmoid(x);
    case KP_TANH:
      return hyperbolic_tangent(x);
    case KP_SILU:
      return x * sigmoid(x);
    default:
      return x;
  }
}
