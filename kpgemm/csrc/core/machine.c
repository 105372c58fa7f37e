#include "core/machine.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

enum { MAX_CHOICES = 3 };

/* Small enough for any server core, where the system does not tell. */
static kp_machine machine = {.l1 = 32U << 10, .l2 = 512U << 10, .l3 = 8U << 20};

/* Lists the vector kernels that this CPU runs, best first. */
static size_t detect_cpu(const kp_kernels **choices) {
  size_t count = 0;
#if defined(__x86_64__)
  __builtin_cpu_init();
  unsigned signature = 0, features = 0, extended = 0, unused = 0;
  __get_cpuid(1, &signature, &unused, &features, &unused);
  __get_cpuid_count(7, 1, &extended, &unused, &unused, &unused);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
    choices[count++] = &kp_kernels_avx512;
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (features & bit_F16C)) {
    choices[count++] = &kp_kernels_avx2;
  }
  /* From Zen 3 on, additions have pipes of their own. Intel's share the FMAs' ports, and its bf16
   * dot product is no faster than two FMAs. */
  unsigned family = ((signature >> 8) & 0xf) + ((signature >> 20) & 0xff);
  machine.winograd_pays = __builtin_cpu_is("amd") && family >= 0x19;
  machine.bf16_dot_pays = __builtin_cpu_is("amd") && (extended & bit_AVX512BF16);
  machine.deep_l1_queue = __builtin_cpu_is("amd") && family >= 0x1a;
  machine.prefetch_is_dear = __builtin_cpu_is("intel");
#elif defined(__aarch64__)
  enum { HAS_BF16 = 1 << 14 };
  choices[count++] = &kp_kernels_neon;
  machine.bf16_dot_pays = getauxval(AT_HWCAP2) & HAS_BF16;
#endif
  return count;
}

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

static void detect(void) {
  const kp_kernels *choices[MAX_CHOICES];
  size_t count = detect_cpu(choices);
  choices[count++] = &kp_kernels_portable;
  const char *forced = getenv("KPGEMM_ISA"), *verbose = getenv("KPGEMM_VERBOSE");
  for (size_t i = 0; i < count && !machine.kernels; i++) {
    if (!forced || !*forced || strcmp(forced, choices[i]->name) == 0) machine.kernels = choices[i];
  }
  machine.verbose = verbose && *verbose && strcmp(verbose, "0") != 0;
  detect_caches();
}

const kp_machine *kp_this_machine(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, detect);
  return &machine;
}

const char *kp_isa(void) {
  const kp_kernels *kernels = kp_this_machine()->kernels;
  return kernels ? kernels->name : NULL;
}
