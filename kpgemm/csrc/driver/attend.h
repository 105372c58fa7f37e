/* Attention's driver: cuts the heads into tiles of queries and blocks of keys. */
#ifndef KPGEMM_DRIVER_ATTEND_H
#define KPGEMM_DRIVER_ATTEND_H

#include "kernels/attention/attention.h"
#include "kpgemm.h"

enum { KP_MAX_STEPS = 8 };

typedef enum { KP_PLAIN_SOFTMAX, KP_NAN_TO_ZERO, KP_EMPTY_TO_ZERO, KP_SOFTMAXES } kp_softmax;

/* What an attention does at any batch size and lengths. */
typedef struct {
  size_t heads, kv_heads, size, value_size;
  float scale;
  kp_softmax softmax;
  kp_precision precision;
  size_t step_count;
  kp_score_step steps[KP_MAX_STEPS];
} kp_attention_form;

/* Strides in elements; 0 broadcasts. A row is a position, and a column a feature or a key. */
typedef struct {
  size_t batch, head, row, column;
} kp_head_strides;

typedef struct {
  const void *data;
  kp_head_strides strides;
} kp_head_tensor;

static inline size_t kp_head_offset(kp_head_strides strides, size_t batch, size_t head,
                                    size_t row) {
  return (batch * strides.batch) + (head * strides.head) + (row * strides.row);
}

static inline const float *kp_head_row(const kp_head_tensor *tensor, size_t batch, size_t head,
                                       size_t row) {
  return (const float *)tensor->data + kp_head_offset(tensor->strides, batch, head, row);
}

/* Features lie next to each other, and so do a step input's keys unless they broadcast. */
typedef struct {
  const kp_attention_form *form;
  size_t batch, queries, keys;
  /* If not 0, the last step is causal and hides with minus infinity. It then shows a query only so
   * many positions, which end at its own and hold at least one key. */
  size_t window;
  bool window_stops; /* at the last key, for the queries that lie after it */
  kp_head_tensor q, k, v, step_inputs[KP_MAX_STEPS];
  float *y;
  kp_head_strides y_strides;
} kp_attention;

/* The problem is valid, and no size is 0. A task takes whole
 * tiles, whose bounds depend on the lengths alone, so results do not depend on the thread count. */
kp_status kp_attend(const kp_attention *problem, const kp_executor *executor);

/* Whether so few queries run one at a time, rather than in tiles. In a lossy precision only a
 * lone one does, so that padding a sentence never changes its arithmetic. */
bool kp_attends_singly(kp_precision precision, size_t queries);

#endif
