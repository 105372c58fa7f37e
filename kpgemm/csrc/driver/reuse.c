#include "driver/reuse.h"

#include <stdint.h>

/* More weights than a ranker has. A longer cycle is forgotten, and so counts as far. */
enum { REMEMBERED = 32 };

typedef struct {
  const void *weights[REMEMBERED];
  size_t clocks[REMEMBERED]; /* the clock after each one's last use */
  size_t clock;              /* the bytes used so far */
  size_t oldest;
} history;

size_t kp_reuse_distance(const void *weight, size_t bytes) {
  static _Thread_local history own;
  history *past = &own;
  past->clock += bytes;
  size_t at = 0;
  while (at < REMEMBERED && past->weights[at] != weight) at++;
  const size_t distance = at < REMEMBERED ? past->clock - past->clocks[at] : SIZE_MAX;
  if (at == REMEMBERED) at = past->oldest++ % REMEMBERED;
  past->weights[at] = weight;
  past->clocks[at] = past->clock;
  return distance;
}
