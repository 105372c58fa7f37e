/* Where the heads of a query, key or value lie in a tensor; kpgemm/shared/ops/heads.py has the
 * forms. */
#ifndef KPGEMM_OPS_HEADS_H
#define KPGEMM_OPS_HEADS_H

#include "driver/attend.h"
#include "ops/kind.h"

typedef enum { KP_BLW, KP_LBW, KP_BHLD, KP_ORDERS } kp_order;

typedef struct {
  kp_order order;
  size_t input, start, step;
  size_t count, size; /* of the heads */
} kp_heads;

/* `prefix`, then a number from 1 to 2^24, so that products of a few cannot overflow. */
bool kp_take_size(const char **text, const char *prefix, size_t *size);

bool kp_take_order(const char **text, const char *prefix, kp_order *order);

/* `prefix`, then the order and the place of `count` heads of `size` features. */
bool kp_take_heads(const char **text, const char *prefix, size_t count, size_t size,
                   kp_heads *heads);

/* Whether the tensor has room for the heads. `name` is for the message. */
bool kp_check_heads(const kp_heads *heads, kp_axes shape, const char *name, kp_error *error);

/* These two give KP_UNKNOWN for a shape of the wrong rank. */
int64_t kp_heads_batch(const kp_heads *heads, kp_axes shape);
int64_t kp_heads_length(const kp_heads *heads, kp_axes shape);

kp_head_strides kp_heads_strides(const kp_heads *heads, kp_axes shape);
kp_head_tensor kp_view_heads(const kp_heads *heads, const kp_tensor *tensor);

/* Whether a shape broadcasts to these sizes of (batch, heads, rows, columns). */
bool kp_broadcasts_to_heads(kp_axes shape, const int64_t sizes[4]);

/* A tensor of such a shape, with a stride of 0 for each axis of size 1. */
kp_head_tensor kp_view_broadcast(const kp_tensor *tensor);

#endif
