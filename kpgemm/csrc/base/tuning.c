/* The values that are tuned for each kind of CPU.
 *
 * A prefetch into L1 holds one of its few miss slots until the line arrives, so on most cores it
 * must stay near. Tall tiles need more lead than that, and take it in L2. Under three rows a tile
 * is all loads, and the hardware's prefetcher does better alone. */
#include "base/cpu.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

enum { NEAR = 256, MIDDLE = 1280, FAR = 2560 };

#define USUAL_PREFETCH \
  .short_tile = {3, 0, NEAR, NEAR, true, false}, .tall_tile = {0, 0, FAR, FAR, false, false}

static const kp_tuning USUAL = {.bf16_dot_pays = true, USUAL_PREFETCH};

#if defined(__x86_64__)

/* Its own prefetcher keeps up with anything in L3. */
static const kp_tuning ZEN3 = {.winograd_pays = true,
                               .bf16_dot_pays = true,
                               .follows_pixels = true,
                               .short_tile = {3, 0, MIDDLE, MIDDLE, true, true},
                               .tall_tile = {0, 0, FAR, FAR, false, true}};

static const kp_tuning ZEN4 = {.winograd_pays = true, .bf16_dot_pays = true, USUAL_PREFETCH};

/* Its L1 tracks enough misses for prefetches from far ahead. */
static const kp_tuning ZEN5 = {.winograd_pays = true,
                               .bf16_dot_pays = true,
                               .short_tile = {3, 0, NEAR, FAR, true, false},
                               .tall_tile = {0, 0, FAR, FAR, true, false}};

/* Prefetches cost a tenth of the speed on weights in L2, so they are kept for larger ones.
 * A tall tile loses as much on weights in L3, but gains a quarter on those from memory. */
static const kp_tuning INTEL = {.wide_pairs_pay = true,
                                .short_tile = {0, 4, MIDDLE, MIDDLE, true, false},
                                .tall_tile = {0, 1, MIDDLE, MIDDLE, true, true}};

const kp_tuning *kp_cpu_tuning(void) {
  unsigned signature = 0, unused = 0;
  __builtin_cpu_init();
  __get_cpuid(1, &signature, &unused, &unused, &unused);
  const unsigned family = ((signature >> 8) & 0xf) + ((signature >> 20) & 0xff);
  if (__builtin_cpu_is("intel")) return &INTEL;
  if (!__builtin_cpu_is("amd") || family < 0x19) return &USUAL;
  if (family > 0x19) return &ZEN5;
  return __builtin_cpu_supports("avx512f") ? &ZEN4 : &ZEN3;
}

#else

const kp_tuning *kp_cpu_tuning(void) { return &USUAL; }

#endif
