/* Tells a small model, whose weights stay in the cache between requests, from a large one. A layer
 * of either may have the same shape, so this goes by what the calling thread has multiplied. */
#ifndef KPGEMM_DRIVER_REUSE_H
#define KPGEMM_DRIVER_REUSE_H

#include <stddef.h>

/* Notes a use of this weight. Gives the bytes of all the weights used since its last use, itself
 * included, or SIZE_MAX if none is remembered. */
size_t kp_reuse_distance(const void *weight, size_t bytes);

#endif
