/* How every tile writes its sums to a kp_output. */
#include "kernels/output.h"

/* `rows` rows of `across` vectors. A row's last vector holds `last` outputs, and the others `each`.
 * Rows lie a stride apart, or where `offsets` says. All but `last` and `offsets` are constants. */
typedef struct {
  size_t rows, across, each, last;
  const size_t *offsets;
} output_shape;

KP_INLINE size_t outputs_in(output_shape shape, size_t vector) {
  return (vector + 1) % shape.across ? shape.each : shape.last;
}

KP_INLINE size_t output_offset(size_t stride, output_shape shape, size_t vector) {
  const size_t row = vector / shape.across;
  return (shape.offsets ? shape.offsets[row] : row * stride) + (vector % shape.across * shape.each);
}

/* Reads every addend before it stores, since a tile may hold a row twice. `to` is a copy, so that
 * the compiler need not suspect the stores of changing it. */
KP_INLINE void finish(kp_output to, output_shape shape, vec *sums) {
  const size_t total = shape.rows * shape.across;
  if (to.bias) {
    KP_UNROLL for (size_t i = 0; i < total; i++) {
      sums[i] += vec_load_some(to.bias + (i % shape.across * shape.each), outputs_in(shape, i));
    }
  }
  if (to.addend) {
    KP_UNROLL for (size_t i = 0; i < total; i++) {
      sums[i] +=
          vec_load_some(to.addend + output_offset(to.stride, shape, i), outputs_in(shape, i));
    }
  }
  if (kp_is_clamp(to.activation)) {
    const vec low = vec_all(to.activation.low);
    KP_UNROLL for (size_t i = 0; i < total; i++) sums[i] = vec_at_least(sums[i], low);
    if (__builtin_expect(to.activation.kind != KP_RELU, 0)) {
      const vec high = vec_all(to.activation.kind == KP_CLIP ? to.activation.high : 6);
      KP_UNROLL for (size_t i = 0; i < total; i++) sums[i] = vec_at_most(sums[i], high);
    }
  }
  KP_UNROLL for (size_t i = 0; i < total; i++) {
    vec_store_some(to.y + output_offset(to.stride, shape, i), sums[i], outputs_in(shape, i));
  }
}
