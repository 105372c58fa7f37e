/* Memory to lend for the length of a call: on the stack if it is small. */
#ifndef KPGEMM_BASE_SCRATCH_H
#define KPGEMM_BASE_SCRATCH_H

#include <stdint.h>
#include <stdlib.h>

enum { KP_SCRATCH_ALIGNMENT = 64 };

/* It needs no initializer. */
typedef struct {
  char *allocated;
  char small[16384] __attribute__((aligned(KP_SCRATCH_ALIGNMENT)));
} kp_scratch;

/* Memory that starts on a cache line, or NULL. Call it once, and kp_free_scratch afterwards. */
static inline void *kp_take_scratch(kp_scratch *scratch, size_t bytes) {
  scratch->allocated = NULL;
  if (bytes <= sizeof scratch->small) return scratch->small;
  char *memory = scratch->allocated = (char *)malloc(bytes + KP_SCRATCH_ALIGNMENT);
  return memory ? memory + (-(uintptr_t)memory % KP_SCRATCH_ALIGNMENT) : NULL;
}

static inline void kp_free_scratch(const kp_scratch *scratch) {
  if (scratch->allocated) free(scratch->allocated);
}

#endif
