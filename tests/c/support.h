/* Shared by the C tests: checks, seeded numbers, and buffers that end at a guard page. */
#ifndef KPGEMM_TESTS_SUPPORT_H
#define KPGEMM_TESTS_SUPPORT_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/machine.h"
#include "kpgemm.h"

#define CHECK(condition, ...)                                               \
  do {                                                                      \
    if (!(condition)) {                                                     \
      (void)fprintf(stderr, "%s:%d: %s: ", __FILE__, __LINE__, #condition); \
      (void)fprintf(stderr, __VA_ARGS__);                                   \
      (void)fputc('\n', stderr);                                            \
      abort();                                                              \
    }                                                                       \
  } while (0)

#ifdef EMULATED_AVX512
/* Stands in for Linux, which grants AMX only on a CPU that has it. */
long syscall(long number, ...) { return number == SYS_arch_prctl ? 0 : -1; }
#endif

/* The tests change what was detected, to reach paths that this CPU would not take. */
static inline kp_machine *test_machine(void) {
  kp_machine *machine = (kp_machine *)kp_this_machine();
  machine->tuning.winograd_pays = machine->tuning.bf16_dot_pays = true;
  machine->tuning.wide_pairs_pay = true;
#ifdef EMULATED_AVX512
  machine->isa = "avx512";
  machine->features = KP_AVX512 | KP_AVX512_BF16 | KP_AVX512_VNNI | KP_AMX |
                      (__builtin_cpu_supports("avx2") ? KP_AVX2 | KP_AVX_VNNI : 0);
#endif
  CHECK(machine->isa, "%s", kp_status_message(KP_BAD_ISA));
  return machine;
}

static inline size_t random_below(size_t bound) {
  static uint64_t state = 20240229;
  state = (state * 6364136223846793005U) + 1442695040888963407U;
  return (size_t)(state >> 33) % bound;
}

typedef struct {
  void *data;
  char *mapping;
  size_t mapped;
} guarded;

/* Between two pages that fault, and touching one of them: mostly the one behind. */
static inline guarded guarded_new(size_t bytes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE), usable = (bytes / page + 1) * page;
  char *mapping = mmap(NULL, usable + (2 * page), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(mapping != MAP_FAILED && mprotect(mapping + page, usable, PROT_READ | PROT_WRITE) == 0,
        "%zu bytes", bytes);
  return (guarded){mapping + page + (random_below(4) ? usable - bytes : 0), mapping,
                   usable + (2 * page)};
}

static inline void guarded_free(guarded buffer) { munmap(buffer.mapping, buffer.mapped); }

#endif
