/* What the CPU and the environment say, found once for each process. */
#ifndef KPGEMM_BASE_MACHINE_H
#define KPGEMM_BASE_MACHINE_H

#include <stdbool.h>
#include <stddef.h>

/* A kernel names the features that it needs as a set of these. */
typedef enum {
  KP_AVX2 = 1 << 0, /* with FMA and F16C */
  KP_AVX_VNNI = 1 << 1,
  KP_AVX512 = 1 << 2, /* F and BW */
  KP_AVX512_VNNI = 1 << 3,
  KP_AVX512_BF16 = 1 << 4,
  KP_AMX = 1 << 5, /* int8 and bf16; kp_may_use_amx must agree too */
  KP_NEON = 1 << 6,
  KP_NEON_DOT = 1 << 7,
  KP_NEON_I8MM = 1 << 8,
  KP_NEON_BF16 = 1 << 9,
} kp_feature;

/* How CPUs with the same features differ in what is fast. */
typedef struct {
  bool winograd_pays;  /* additions have pipes of their own, beside the FMAs' */
  bool bf16_dot_pays;  /* the bf16 dot product, where there is one, is faster than two FMAs */
  bool wide_pairs_pay; /* on 16-wide panels, the plain tile waits on L2 and on widening halves */
  bool follows_pixels; /* it prefetches a 1 x 1 layer's images better than our lists do */
  /* How a tile that has the weights to itself prefetches them, if it is short and if it is tall. */
  struct kp_lone_prefetch {
    size_t least_rows;
    size_t least_halves_of_l2; /* a smaller weight is not prefetched */
    size_t ahead, large_ahead; /* bytes; the latter for a weight that likely comes from memory */
    bool into_l1;
    bool only_from_memory; /* a weight that is likely still in L3 is not prefetched either */
  } short_tile, tall_tile;
} kp_tuning;

typedef struct {
  const char *isa;   /* the vector instruction set in use; NULL if KPGEMM_ISA cannot be met */
  unsigned features; /* those that go with it */
  size_t l1, l2, l3; /* bytes of data cache */
  kp_tuning tuning;
  int verbosity;
} kp_machine;

/* A small product asks several times, so after the first the answer is one load. */
static inline const kp_machine *kp_this_machine(void) {
  extern const kp_machine *kp_detected_machine;
  const kp_machine *kp_detect_machine(void);
  const kp_machine *known = __atomic_load_n(&kp_detected_machine, __ATOMIC_ACQUIRE);
  return known ? known : kp_detect_machine();
}

static inline bool kp_has(const kp_machine *machine, unsigned features) {
  return (machine->features & features) == features;
}

/* Asks Linux, once, for the right to use AMX's registers. That enlarges every signal frame of the
 * process, so it waits until a product needs them. */
bool kp_may_use_amx(void);

#endif
