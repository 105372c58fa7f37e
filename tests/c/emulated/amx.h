/* AMX's intrinsics as plain loops, for eight registers of 16 rows x 64 bytes. As on the hardware,
 * using them without a configuration is a fault. */
#ifndef KPGEMM_TESTS_EMULATED_AMX_H
#define KPGEMM_TESTS_EMULATED_AMX_H

#include <math.h>
#include <stdbool.h>
#include <stdlib.h>

#include "formats/half.h"

typedef union {
  int8_t bytes[16][16][4];
  uint16_t halves[16][16][2];
  int32_t integers[16][16];
  float floats[16][16];
} amx_register;

static _Thread_local bool amx_is_configured;

static inline amx_register *amx(int index) {
  static _Thread_local amx_register registers[8];
  if (!amx_is_configured) abort();
  return &registers[index];
}

static inline void _tile_loadconfig(const void *config) {
  uint8_t full[64] = {1};
  for (int i = 0; i < 8; i++) full[16 + (2 * i)] = 64, full[48 + i] = 16;
  amx_is_configured = memcmp(config, full, sizeof full) == 0;
}

static inline void _tile_release(void) { amx_is_configured = false; }
static inline void _tile_zero(int to) { memset(amx(to), 0, sizeof(amx_register)); }

static inline void _tile_loadd(int to, const void *from, size_t stride) {
  for (size_t i = 0; i < 16; i++) memcpy(amx(to)->bytes[i], (const char *)from + (i * stride), 64);
}

static inline void _tile_stored(int from, void *to, size_t stride) {
  for (size_t i = 0; i < 16; i++) memcpy((char *)to + (i * stride), amx(from)->bytes[i], 64);
}

/* `mask` is 0xff if the right operand's bytes are unsigned, and -1 if not. */
static inline void amx_multiply_bytes(int to, int left, int right, int mask) {
  const amx_register *a = amx(left), *b = amx(right);
  for (int i = 0; i < 16 * 16; i++) {
    int32_t sum = 0;
    for (int k = 0; k < 64; k++)
      sum += a->bytes[i / 16][k / 4][k % 4] * (b->bytes[k / 4][i % 16][k % 4] & mask);
    amx(to)->integers[i / 16][i % 16] += sum;
  }
}

#define _tile_dpbssd(to, left, right) amx_multiply_bytes(to, left, right, -1)
#define _tile_dpbsud(to, left, right) amx_multiply_bytes(to, left, right, 0xff)

/* The hardware reads subnormals as zero. */
static inline float amx_operand(uint16_t half) { return half & 0x7f80 ? kp_widen_bf16(half) : 0; }

static inline void _tile_dpbf16ps(int to, int left, int right) {
  const amx_register *a = amx(left), *b = amx(right);
  for (int i = 0; i < 16 * 16; i++) {
    float sum = 0;
    for (int k = 0; k < 32; k++) {
      sum += amx_operand(a->halves[i / 16][k / 2][k % 2]) *
             amx_operand(b->halves[k / 2][i % 16][k % 2]);
    }
    amx(to)->floats[i / 16][i % 16] += sum;
  }
}

#endif
