/* Arithmetic on sizes and ranges. */
#ifndef KPGEMM_BASE_SIZES_H
#define KPGEMM_BASE_SIZES_H

#include <stddef.h>
#include <stdint.h>

enum { KP_CACHE_LINE = 64 };

/* No tensor has more values, so a count of bytes up to this times 16 cannot overflow. */
#define KP_MOST_VALUES ((size_t)PTRDIFF_MAX / 16)

static inline size_t kp_min(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t kp_max(size_t a, size_t b) { return a > b ? a : b; }
/* Before Ice Lake, Intel's 64-bit division takes 90 cycles, and a small product has a dozen. */
static inline size_t kp_div(size_t a, size_t b) {
  return (a | b) <= UINT32_MAX ? (uint32_t)a / (uint32_t)b : a / b;
}
static inline size_t kp_ceil_div(size_t a, size_t b) { return kp_div(a + b - 1, b); }
static inline size_t kp_round_up(size_t a, size_t b) { return kp_ceil_div(a, b) * b; }

/* The largest multiple of `step` in `value`, but at least one step. */
static inline size_t kp_whole_steps(size_t value, size_t step) {
  return kp_max(kp_div(value, step), 1) * step;
}

/* The next block of `left`, as OpenBLAS cuts: no small block is left at the end. */
static inline size_t kp_next_block(size_t left, size_t block, size_t step) {
  if (left >= 2 * block) return block;
  return left > block ? kp_round_up(kp_ceil_div(left, 2), step) : left;
}

/* A stride of an odd number of cache lines, so that rows fall into different cache sets. */
static inline size_t kp_padded_stride(size_t floats) {
  const size_t line = KP_CACHE_LINE / sizeof(float);
  return (kp_ceil_div(floats, line) | 1) * line;
}

/* A fixed hash, for patterns that real data is unlikely to follow. */
static inline uint32_t kp_scramble(uint32_t number) {
  uint32_t mixed = (number + 1) * 0x9e3779b1U;
  mixed = (mixed ^ (mixed >> 15)) * 0x85ebca77U;
  return (mixed ^ (mixed >> 13)) * 0xc2b2ae3dU;
}

typedef struct {
  size_t begin, end;
} kp_range;

static inline size_t kp_length(kp_range range) { return range.end - range.begin; }

/* One of `shares` nearly equal parts of `total`. */
static inline kp_range kp_share_of(size_t total, size_t shares, size_t index) {
  if (shares <= 1) return (kp_range){0, total};
  return (kp_range){kp_div(total * index, shares), kp_div(total * (index + 1), shares)};
}

#endif
