/* Scalar conversions for the two 16-bit types. Narrowing rounds to nearest, ties to even. */
#ifndef KPGEMM_FORMATS_HALF_H
#define KPGEMM_FORMATS_HALF_H

#include <stdint.h>
#include <string.h>

static inline uint32_t kp_bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

static inline float kp_float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline uint32_t kp_shift_to_even(uint32_t bits, uint32_t shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

static inline float kp_widen_bf16(uint16_t half) { return kp_float_of((uint32_t)half << 16); }

static inline uint16_t kp_narrow_bf16(float value) {
  uint32_t bits = kp_bits_of(value);
  return (uint16_t)(value != value ? (bits >> 16) | 0x40 : kp_shift_to_even(bits, 16));
}

static inline float kp_widen_f16(uint16_t half) {
  uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7fffU;
  if (size < 0x400) return kp_float_of(sign | kp_bits_of((float)size * 0x1p-24F));
  uint32_t rebias = size >= 0x7c00 ? 255 - 31 : 127 - 15;
  return kp_float_of(sign | ((size << 13) + (rebias << 23)));
}

static inline uint16_t kp_narrow_f16(float value) {
  uint32_t sign = (kp_bits_of(value) >> 16) & 0x8000, size = kp_bits_of(value) & 0x7fffffff;
  uint32_t exponent = size >> 23, half = 0;
  if (exponent >= 127 + 16) {
    half = size > 0x7f800000 ? 0x7e00 : 0x7c00;
  } else if (exponent >= 127 - 14) {
    half = kp_shift_to_even(size - ((127U - 15) << 23), 13);
  } else if (exponent >= 127 - 25) {
    half = kp_shift_to_even((size & 0x7fffff) | 0x800000, 126 - exponent);
  }
  return (uint16_t)(sign | half);
}

#endif
