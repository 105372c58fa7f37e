/* The last stage of every product and convolution: y = activation(sums + bias + addend). */
#ifndef KPGEMM_KERNELS_OUTPUT_H
#define KPGEMM_KERNELS_OUTPUT_H

#include "kpgemm.h"

/* After the public activations come those that only a convolution's tag can name. */
enum {
  KP_ACTIVATIONS = KP_SILU + 1,
  KP_RELU6 = KP_ACTIVATIONS,
  KP_HARD_SWISH,
  KP_LEAKY_RELU,
  KP_CLIP
};

typedef struct {
  unsigned kind;   /* a kp_activation, or one of the above */
  float slope;     /* of KP_LEAKY_RELU */
  float low, high; /* of KP_CLIP, and otherwise 0 */
} kp_nonlinearity;

/* The pointers stand at the first feature of the first row. A tile applies the activation itself
 * if that is a clamp. The others need too many registers, so its driver calls kp_activate_rows. */
typedef struct {
  float *y;
  size_t stride;       /* between rows */
  const float *bias;   /* a value for each feature, or NULL */
  const float *addend; /* laid out like y, which it may be; or NULL */
  kp_nonlinearity activation;
} kp_output;

/* The same output from `offset` floats on, where the bias of `feature` applies. */
static inline kp_output kp_output_at(kp_output output, size_t offset, size_t feature) {
  output.y += offset;
  if (output.addend) output.addend += offset;
  if (output.bias) output.bias += feature;
  return output;
}

/* For a sum that takes several passes: the first adds the bias and the addend, each later one adds
 * to y, and the last one activates. */
static inline kp_output kp_output_of_pass(kp_output output, bool is_first, bool is_last) {
  if (!is_first) {
    output.bias = NULL;
    output.addend = output.y;
  }
  if (!is_last) output.activation.kind = KP_NO_ACTIVATION;
  return output;
}

static inline bool kp_is_clamp(kp_nonlinearity activation) {
  return activation.kind == KP_RELU || activation.kind == KP_RELU6 || activation.kind == KP_CLIP;
}

static inline bool kp_tiles_activate(kp_nonlinearity activation) {
  return activation.kind == KP_NO_ACTIVATION || kp_is_clamp(activation);
}

/* Activates an array in place. */
typedef void kp_activator(kp_nonlinearity activation, float *values, size_t count);

static inline void kp_activate_rows(kp_activator *activate, const kp_output *output, size_t rows,
                                    size_t columns) {
  const size_t joined = output->stride == columns ? rows : 1;
  for (size_t row = 0; output->activation.kind && row < rows; row += joined) {
    activate(output->activation, output->y + (row * output->stride), joined * columns);
  }
}

#endif
