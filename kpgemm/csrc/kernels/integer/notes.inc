/* Prepares a row of bytes for the tile of pairs.inc. A pair of values is safe there unless its sum
 * is beyond 128 in size, and after the rotation only a few in a row are. Each step that has such a
 * pair loses its odd bytes to a list after the row. */

/* Follows a row's bytes. An entry has a step's odd bytes in place, and its number in the others. */
typedef struct {
  uint32_t start; /* of each sum: it takes the weights' 128 off again */
  uint32_t count, entries[];
} __attribute__((may_alias)) row_notes;

static const uint32_t ODD_BYTES_MASK = 0xff00ff00U;

KP_INLINE uint32_t entry_of(uint32_t bytes, uint32_t step) {
  return (bytes & ODD_BYTES_MASK) | (step & 0xff) | (step >> 8 << 16);
}

KP_INLINE size_t step_of(uint32_t entry) { return (entry & 0xff) | ((entry >> 8) & 0xff00); }

/* A bit for each of up to 64 steps that is not safe. Their values are added to `total`. */
KP_INLINE uint64_t unsafe_steps(const char *x, size_t steps, vec_bits *total) {
  uint64_t unsafe = 0;
  for (size_t step = 0; step < steps; step += KP_LANES) {
    const vec bytes = vec_load_some((const float *)x + step, steps - step);
    const vec_shorts pairs = (vec_shorts)vec_even_bytes(bytes) + (vec_shorts)vec_odd_bytes(bytes);
    *total = vec_dot_shorts(*total, (vec_bits)pairs, (vec_bits)((vec_shorts){0} + 1));
    unsafe |= (uint64_t)vec_nonzero_lanes((vec_bits)((pairs > 128) | (pairs < -128))) << step;
  }
  return unsafe;
}

static void write_notes(char *x, size_t depth) {
  row_notes *notes = (row_notes *)(x + depth);
  uint32_t *steps = (uint32_t *)x, count = 0, sum = 0;
  vec_bits total = {0};
  for (size_t first = 0; first < depth / 4; first += 64) {
    uint64_t unsafe = unsafe_steps(x + (4 * first), kp_min((depth / 4) - first, 64), &total);
    for (; unsafe; unsafe &= unsafe - 1) {
      const uint32_t step = (uint32_t)first + (uint32_t)__builtin_ctzll(unsafe),
                     bytes = steps[step];
      notes->entries[count++] = entry_of(bytes, step);
      steps[step] = bytes & ~ODD_BYTES_MASK;
      sum -= (uint32_t)((int8_t)(bytes >> 8) + (int8_t)(bytes >> 24));
    }
  }
  KP_UNROLL for (int i = 0; i < KP_LANES; i++) sum += total[i];
  notes->start = -(sum << 7);
  notes->count = count;
}
