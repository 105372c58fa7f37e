#include "base/cpu.h"

#include <pthread.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

static unsigned feature_if(bool present, kp_feature feature) { return present ? feature : 0; }

#if defined(__x86_64__)

/* The compiler's own test knows whether the system saves the registers, but only older features. */
unsigned kp_cpu_features(void) {
  enum { F16C = 1 << 29, AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5, AMX = 1 << 22 | 3 << 24 };
  unsigned basic = 0, newer = 0, newest = 0, unused = 0;
  __builtin_cpu_init();
  __get_cpuid(1, &unused, &unused, &basic, &unused);
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &newer);
  __get_cpuid_count(7, 1, &newest, &unused, &unused, &unused);
  return feature_if(__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && basic & F16C,
                    KP_AVX2) |
         feature_if(__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw"),
                    KP_AVX512) |
         feature_if(__builtin_cpu_supports("avx512vnni"), KP_AVX512_VNNI) |
         feature_if(newest & AVX_VNNI, KP_AVX_VNNI) |
         feature_if(newest & AVX512_BF16, KP_AVX512_BF16) |
         feature_if((newer & AMX) == AMX, KP_AMX);
}

static bool amx_granted;

static void ask_for_amx(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  amx_granted = syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

bool kp_may_use_amx(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, ask_for_amx);
  return amx_granted;
}

#elif defined(__aarch64__)

unsigned kp_cpu_features(void) {
  enum { DOT = 1 << 20, I8MM = 1 << 13, BF16 = 1 << 14 };
  return KP_NEON | feature_if(getauxval(AT_HWCAP) & DOT, KP_NEON_DOT) |
         feature_if(getauxval(AT_HWCAP2) & I8MM, KP_NEON_I8MM) |
         feature_if(getauxval(AT_HWCAP2) & BF16, KP_NEON_BF16);
}

#else

unsigned kp_cpu_features(void) { return 0; }

#endif
