/* Runs an LSTM or a GRU over a batch of sequences. */
#ifndef KPGEMM_DRIVER_RECUR_H
#define KPGEMM_DRIVER_RECUR_H

#include "driver/product.h"

/* KP_GRU resets the state before it multiplies for the candidate, and KP_GRU_LINEAR afterwards. */
typedef enum { KP_LSTM, KP_GRU, KP_GRU_LINEAR, KP_CELLS } kp_cell;

typedef enum { KP_FORWARD, KP_REVERSE, KP_BIDIRECTIONAL, KP_DIRECTIONS } kp_direction;

/* Packed matrices of one format, one after another. */
typedef struct {
  kp_format format;
  size_t matrix_bytes;
} kp_matrices;

typedef struct {
  kp_cell cell;
  kp_direction direction;
  /* Each direction has one matrix of each, with the gates side by side. The exception is KP_GRU's
   * recurrent weight, which has a matrix for each gate. */
  kp_matrices input, recurrent;
  bool is_keras;       /* it has Keras's order of gates, and Keras's biases */
  bool keeps_last;     /* y holds only the last step */
  bool repeats_output; /* a masked step gives the output before it, and not zeros */
} kp_recurrent_layer;

static inline size_t kp_gate_count(kp_cell cell) { return cell == KP_LSTM ? 4 : 3; }
static inline size_t kp_recurrent_parts(kp_cell cell) { return cell == KP_GRU ? 3 : 1; }
/* One is for the product with x. A second is for the product with the state. */
static inline size_t kp_bias_count(const kp_recurrent_layer *layer) {
  return layer->is_keras && layer->cell != KP_GRU_LINEAR ? 1 : 2;
}
static inline size_t kp_direction_count(kp_direction direction) {
  return direction == KP_BIDIRECTIONAL ? 2 : 1;
}

/* An input that has only one row for the whole batch, which every sequence then reads. */
typedef struct {
  bool x, initial_h, initial_c, mask;
} kp_broadcasts;

/* The tensors have ONNX's shapes. The batch is not empty. */
typedef struct {
  const kp_recurrent_layer *layer;
  size_t steps, batch;
  const float *x;
  const char *input_weight, *recurrent_weight;
  const float *bias, *initial_h, *initial_c; /* each NULL for zeros */
  const int32_t *lengths;                    /* from 0 to `steps`; NULL if all are `steps` */
  const uint8_t *mask; /* for each step and sequence, 0 to skip that step; or NULL */
  kp_broadcasts broadcasts;
  float *y, *h, *c; /* c is NULL in a GRU */
} kp_recurrence;

/* `arithmetic` is set as in kp_trace. */
kp_status kp_recur(const kp_recurrence *work, const kp_executor *executor, const char **arithmetic);

#endif
