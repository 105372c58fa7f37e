/* Winograd's transforms along one axis: outputs = A (G taps * B inputs), point by point.
 *
 * F4 evaluates at 0, +-a, +-b and infinity, with a = 1/sqrt(2) and b = sqrt(2). That takes no more
 * operations than the usual 1 and 2, and rounds less. Every divisor is moved into A, since the
 * taps are transformed most often.
 *
 * At stride 2, the outer taps see only the even inputs: F(2, 2) gives their three points, and the
 * middle tap adds one plain product to each output. */

#include "kernels/forms.h"

enum { MOST_POINTS = KP_MOST_POINTS, MOST_OUTPUTS = 4, MOST_TAPS = 3 };
#define POINT_A 0.707106781F
#define POINT_B 1.414213562F

KP_INLINE size_t scheme_taps(kp_scheme scheme) { return scheme == KP_ONE_TAP ? 1 : MOST_TAPS; }

KP_INLINE vec scaled_sum(float scale, vec a, vec b) { return vec_fma(vec_all(scale), a, b); }

KP_INLINE void transform_inputs(kp_scheme scheme, const vec *d, vec *points) {
  if (scheme == KP_ONE_TAP) {
    points[0] = d[0];
  } else if (scheme == KP_F2) {
    points[0] = d[0] - d[2];
    points[1] = d[1] + d[2];
    points[2] = d[2] - d[1];
    points[3] = d[3] - d[1];
  } else if (scheme == KP_F2_STRIDED) {
    points[0] = d[0] - d[2];
    points[1] = d[1];
    points[2] = d[2];
    points[3] = d[3];
    points[4] = d[4] - d[2];
  } else {
    const vec even_a = scaled_sum(-2, d[2], d[4]), odd_a = scaled_sum(-2, d[1], d[3]);
    const vec even_b = scaled_sum(-0.5F, d[2], d[4]), odd_b = scaled_sum(-0.5F, d[1], d[3]);
    points[0] = scaled_sum(-2.5F, d[2], d[0] + d[4]);
    points[1] = scaled_sum(POINT_A, odd_a, even_a);
    points[2] = scaled_sum(-POINT_A, odd_a, even_a);
    points[3] = scaled_sum(POINT_B, odd_b, even_b);
    points[4] = scaled_sum(-POINT_B, odd_b, even_b);
    points[5] = scaled_sum(-2.5F, d[3], d[1] + d[5]);
  }
}

KP_INLINE void transform_taps(kp_scheme scheme, const vec *g, vec *points) {
  points[0] = g[0];
  if (scheme == KP_F2) {
    points[1] = (g[0] + g[2]) + g[1];
    points[2] = (g[0] + g[2]) - g[1];
    points[3] = g[2];
  } else if (scheme == KP_F2_STRIDED) {
    points[1] = points[3] = g[1];
    points[2] = g[0] + g[2];
    points[4] = g[2];
  } else if (scheme == KP_F4) {
    const vec even_a = scaled_sum(0.5F, g[2], g[0]), even_b = scaled_sum(2, g[2], g[0]);
    points[1] = scaled_sum(POINT_A, g[1], even_a);
    points[2] = scaled_sum(-POINT_A, g[1], even_a);
    points[3] = scaled_sum(POINT_B, g[1], even_b);
    points[4] = scaled_sum(-POINT_B, g[1], even_b);
    points[5] = g[2];
  }
}

KP_INLINE void transform_sums(kp_scheme scheme, const vec *m, vec *outputs) {
  if (scheme == KP_ONE_TAP) {
    outputs[0] = m[0];
  } else if (scheme == KP_F2) {
    outputs[0] = scaled_sum(0.5F, m[1] + m[2], m[0]);
    outputs[1] = scaled_sum(0.5F, m[1] - m[2], m[3]);
  } else if (scheme == KP_F2_STRIDED) {
    outputs[0] = (m[0] + m[1]) + m[2];
    outputs[1] = (m[4] + m[3]) + m[2];
  } else {
    const float at_a = -2.0F / 3, at_b = 1.0F / 6; /* 1 / (2 a^2 (a^2 - b^2)), and the reverse */
    const vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    outputs[0] = scaled_sum(at_a, even_a, scaled_sum(at_b, even_b, m[0]));
    outputs[1] = scaled_sum(at_a * POINT_A, odd_a, (at_b * POINT_B) * odd_b);
    outputs[2] = (even_b - even_a) * (1.0F / 3);
    outputs[3] = scaled_sum(at_a * POINT_A / 2, odd_a, scaled_sum(at_b * POINT_B * 2, odd_b, m[5]));
  }
}
