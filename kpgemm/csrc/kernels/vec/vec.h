/* The vector operations that the compiler writes well by itself, for any KP_LANES. */
#ifndef KPGEMM_KERNELS_VEC_H
#define KPGEMM_KERNELS_VEC_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Tile shapes are arguments. Inlining turns them into constants, and unrolling turns the arrays
 * that they size into registers. A build for size does neither, and compiles quickly. */
#if defined(__OPTIMIZE_SIZE__)
#define KP_INLINE static inline
#define KP_UNROLL
#elif defined(__clang__)
#define KP_INLINE static inline __attribute__((always_inline))
#define KP_UNROLL _Pragma("clang loop unroll(full)")
#else
#define KP_INLINE static inline __attribute__((always_inline))
#define KP_UNROLL _Pragma("GCC unroll 32")
#endif

typedef float vec __attribute__((vector_size(4 * KP_LANES)));
typedef int32_t vec_mask __attribute__((vector_size(4 * KP_LANES)));
typedef uint32_t vec_bits __attribute__((vector_size(4 * KP_LANES)));

/* f(lane, argument) for each lane. */
#define KP_FOUR_LANES(f, a, i) f((i), a), f((i) + 1, a), f((i) + 2, a), f((i) + 3, a)
#define KP_EIGHT_LANES(f, a, i) KP_FOUR_LANES(f, a, i), KP_FOUR_LANES(f, a, (i) + 4)
#if KP_LANES == 4
#define KP_EACH_LANE(f, a) KP_FOUR_LANES(f, a, 0)
#elif KP_LANES == 8
#define KP_EACH_LANE(f, a) KP_EIGHT_LANES(f, a, 0)
#else
#define KP_EACH_LANE(f, a) KP_EIGHT_LANES(f, a, 0), KP_EIGHT_LANES(f, a, 8)
#endif

/* Lane i of the result is lane f(i, argument) of a followed by b. */
#ifdef __clang__
#define KP_SHUFFLE(a, b, f, argument) __builtin_shufflevector(a, b, KP_EACH_LANE(f, argument))
#else
#define KP_SHUFFLE(a, b, f, argument) __builtin_shuffle(a, b, (vec_mask){KP_EACH_LANE(f, argument)})
#endif

#define KP_SAME(i, value) (value)
#define KP_GROUP_OF(i, size) ((i) / (size))
#define KP_EVEN_GROUPS(i, size) ((i) & (size) ? KP_LANES + (i) - (size) : (i))
#define KP_ODD_GROUPS(i, size) ((i) & (size) ? KP_LANES + (i) : ((i) + (size)) % KP_LANES)

KP_INLINE vec vec_all(float value) { return (vec){KP_EACH_LANE(KP_SAME, value)}; }

KP_INLINE vec vec_load(const void *from) {
  typedef vec unaligned __attribute__((aligned(1), may_alias));
  return *(const unaligned *)from;
}

#ifndef KP_OWN_LOAD_ALL
/* The same four bytes in every lane. */
KP_INLINE vec vec_load_all(const void *from) {
  uint32_t bits;
  memcpy(&bits, from, sizeof bits);
  return (vec)((vec_bits){0} + bits);
}
#endif

KP_INLINE void vec_store(float *to, vec value) {
  typedef vec unaligned __attribute__((aligned(4)));
  *(unaligned *)to = value;
}

/* The first `count` lanes, fewer than all, and zeros. Each instruction set has its own. */
KP_INLINE vec vec_load_first(const float *from, size_t count);
KP_INLINE void vec_store_first(float *to, vec value, size_t count);

/* The first `count` lanes, or all of them. */
KP_INLINE vec vec_load_some(const float *from, size_t count) {
  return count >= KP_LANES ? vec_load(from) : vec_load_first(from, count);
}

KP_INLINE void vec_store_some(float *to, vec value, size_t count) {
  if (count >= KP_LANES) {
    vec_store(to, value);
  } else {
    vec_store_first(to, value, count);
  }
}

KP_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
  return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

KP_INLINE vec vec_abs(vec value) { return (vec)((vec_bits)value & 0x7fffffffU); }

/* Transposes 2 x 2 blocks made of groups of `size` lanes: a gets the even groups of both vectors
 * and b the odd ones. Every transpose and reduction is a few rounds of this. */
KP_INLINE void vec_exchange(vec *a, vec *b, int size) {
  vec x = *a, y = *b;
  *a = size == 1   ? KP_SHUFFLE(x, y, KP_EVEN_GROUPS, 1)
       : size == 2 ? KP_SHUFFLE(x, y, KP_EVEN_GROUPS, 2)
       : size == 4 ? KP_SHUFFLE(x, y, KP_EVEN_GROUPS, 4)
                   : KP_SHUFFLE(x, y, KP_EVEN_GROUPS, 8);
  *b = size == 1   ? KP_SHUFFLE(x, y, KP_ODD_GROUPS, 1)
       : size == 2 ? KP_SHUFFLE(x, y, KP_ODD_GROUPS, 2)
       : size == 4 ? KP_SHUFFLE(x, y, KP_ODD_GROUPS, 4)
                   : KP_SHUFFLE(x, y, KP_ODD_GROUPS, 8);
}

/* Transposes the square of KP_LANES / size vectors whose elements are groups of `size` lanes. */
KP_INLINE void vec_transpose(vec *square, int size) {
  KP_UNROLL for (int round = 0; round < 4; round++) {
    const int apart = 1 << round, count = KP_LANES / size;
    KP_UNROLL for (int i = 0; i < count; i++) {
      if (apart < count && !(i & apart)) vec_exchange(&square[i], &square[i + apart], size * apart);
    }
  }
}

/* Group j of the result is the sum of the groups of parts[j], for j below `count`. */
KP_INLINE vec vec_add_groups(const vec *parts, int count, int size) {
  vec sums[KP_LANES];
  KP_UNROLL for (int i = 0; i < count; i++) sums[i] = parts[i];
  KP_UNROLL for (int round = 0; round < 4; round++) {
    const int apart = 1 << round;
    KP_UNROLL for (int i = 0; i < count; i++) {
      if (size * apart < KP_LANES && i % (2 * apart) == 0) {
        vec other = sums[i + apart < count ? i + apart : i];
        vec_exchange(&sums[i], &other, size * apart);
        sums[i] += other;
      }
    }
  }
  return sums[0];
}

KP_INLINE float vec_sum(vec value) { return vec_add_groups(&value, 1, 1)[0]; }

/* Addresses to prefetch are integers, since they may lie outside any array. */
KP_INLINE void prefetch_to_l1(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 3);  // NOLINT(*-int-to-ptr)
}

KP_INLINE void prefetch_to_l2(uintptr_t address) {
  __builtin_prefetch((const void *)address, 0, 2);  // NOLINT(*-int-to-ptr)
}

#endif
