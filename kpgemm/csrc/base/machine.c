#include "base/machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/cpu.h"
#include "kpgemm.h"

/* The vector instruction sets in order of preference, and the extensions that go with each. */
static const struct {
  const char *name;
  unsigned needs, extensions;
} INSTRUCTION_SETS[] = {
    {"avx512", KP_AVX512, KP_AVX512_VNNI | KP_AVX512_BF16 | KP_AMX},
    {"avx2", KP_AVX2, KP_AVX_VNNI},
    {"neon", KP_NEON, KP_NEON_DOT | KP_NEON_I8MM | KP_NEON_BF16},
    {"portable", 0, 0},
};

/* Small enough for any server core, where the system does not tell. */
static kp_machine machine = {.l1 = 32U << 10, .l2 = 512U << 10, .l3 = 8U << 20};

static bool read_cache_fact(int index, const char *name, char *text, int size) {
  char path[96];
  (void)snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/%s", index, name);
  FILE *file = fopen(path, "re");
  if (!file) return false;
  bool read = fgets(text, size, file) != NULL;
  (void)fclose(file);
  return read;
}

static void detect_caches(void) {
  size_t *sizes[] = {&machine.l1, &machine.l2, &machine.l3};
  char level[16], type[16], size[16];
  for (int i = 0; read_cache_fact(i, "level", level, sizeof level) &&
                  read_cache_fact(i, "type", type, sizeof type) &&
                  read_cache_fact(i, "size", size, sizeof size);
       i++) {
    size_t kibibytes = strtoul(size, NULL, 10);
    if (level[0] >= '1' && level[0] <= '3' && type[0] != 'I' && kibibytes >= 16) {
      *sizes[level[0] - '1'] = kibibytes << 10;
    }
  }
}

static void choose_instruction_set(const char *forced) {
  const unsigned present = kp_cpu_features();
  for (size_t i = 0; i < sizeof INSTRUCTION_SETS / sizeof *INSTRUCTION_SETS; i++) {
    const unsigned needs = INSTRUCTION_SETS[i].needs;
    if ((present & needs) != needs) continue;
    if (forced && *forced && strcmp(forced, INSTRUCTION_SETS[i].name) != 0) continue;
    machine.isa = INSTRUCTION_SETS[i].name;
    machine.features = needs | (present & INSTRUCTION_SETS[i].extensions);
    return;
  }
}

static void detect(void) {
  choose_instruction_set(getenv("KPGEMM_ISA"));
  machine.tuning = *kp_cpu_tuning();
  const char *verbose = getenv("KPGEMM_VERBOSE");
  if (verbose && *verbose && strcmp(verbose, "0") != 0) {
    machine.verbosity = strcmp(verbose, "2") == 0 ? 2 : 1;
  }
  detect_caches();
}

const kp_machine *kp_detected_machine;

const kp_machine *kp_detect_machine(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, detect);
  __atomic_store_n(&kp_detected_machine, &machine, __ATOMIC_RELEASE);
  return &machine;
}

const char *kp_isa(void) { return kp_this_machine()->isa; }
