/* The dot products in plain C. */
#ifndef KPGEMM_KERNELS_INTEGER_PLAIN_H
#define KPGEMM_KERNELS_INTEGER_PLAIN_H

/* The signed field of `bits` bits that starts at bit `low` of each lane. */
KP_INLINE vec_bits signed_field(vec_bits lanes, int low, int bits) {
  return (vec_bits)((vec_mask)(lanes << (32 - bits - low)) >> (32 - bits));
}

KP_INLINE vec_bits vec_dot_shorts(vec_bits sum, vec_bits x, vec_bits w) {
  return sum + (signed_field(x, 0, 16) * signed_field(w, 0, 16)) +
         (signed_field(x, 16, 16) * signed_field(w, 16, 16));
}

KP_INLINE vec_bits vec_dot_bytes(vec_bits sum, vec_bits x, vec_bits w) {
  for (int low = 0; low < 32; low += 8) sum += ((x >> low) & 0xff) * signed_field(w, low, 8);
  return sum;
}

/* The same with w unsigned, and each pair of products saturated to 16 bits. */
KP_INLINE vec_bits vec_dot_pairs(vec_bits sum, vec_bits w, vec_bits x) {
  for (int low = 0; low < 32; low += 16) {
    const vec_mask pair = (vec_mask)vec_dot_bytes((vec_bits){0}, w & (0xffffU << low), x);
    const vec_mask beyond = (pair > INT16_MAX) | (pair < INT16_MIN);
    sum += (vec_bits)((pair & ~beyond) | (((pair >> 31) ^ INT16_MAX) & beyond));
  }
  return sum;
}

KP_INLINE unsigned vec_nonzero_lanes(vec_bits lanes) {
  unsigned bits = 0;
  for (int i = 0; i < KP_LANES; i++) bits |= (unsigned)(lanes[i] != 0) << i;
  return bits;
}

#endif
