/* Products of words on AMX, which takes squares of 16 rows and 16 steps. */
#include "kernels/amx/amx.h"

#include "kernels/amx/tile.inc"

/* AMX multiplies bytes of any two kinds. */
KP_INLINE bool has_unsigned_rows(stage which) {
  (void)which;
  return false;
}

/* AMX wants a row's steps side by side, so each square is transposed where it lies. Missing steps
 * become zeros. */
static void arrange_rows(uint32_t *words, size_t step_stride, size_t rows, size_t steps) {
  for (size_t step = 0; step < steps; step += SIDE) {
    for (size_t row = 0; row < rows; row += SIDE) {
      uint32_t *corner = words + (step * step_stride) + row;
      vec square[SIDE];
      KP_UNROLL for (size_t i = 0; i < SIDE; i++) {
        square[i] = step + i < steps ? vec_load(corner + (i * step_stride)) : vec_all(0);
      }
      vec_transpose(square, 1);
      KP_UNROLL for (size_t i = 0; i < SIDE; i++) {
        store_words(corner + (i * step_stride), (vec_bits)square[i]);
      }
    }
  }
}

/* The registers' numbers must be literals. */
#define KP_MULTIPLY_SQUARE(vector, held)                                 \
  do {                                                                   \
    _tile_loadd(held, right + ((size_t)(vector) * SIDE), bytes);         \
    if (type == BFLOATS) _tile_dpbf16ps(vector, 3, held);                \
    if (type == BYTES && which == SCORES) _tile_dpbssd(vector, 3, held); \
    if (type == BYTES && which == MIX) _tile_dpbsud(vector, 3, held);    \
  } while (0)

/* Writes the unscaled sums of 16 rows. */
KP_INLINE void multiply_squares(number type, stage which, int vectors, word_product p, size_t row,
                                float *to) {
  const size_t width = (size_t)vectors * SIDE, bytes = width * sizeof(uint32_t);
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  for (size_t step = 0; step < p.steps; step += SIDE) {
    const uint32_t *right = p.right + (step * width);
    _tile_loadd(3, p.left + (step * p.step_stride) + row, p.step_stride * sizeof(uint32_t));
    KP_MULTIPLY_SQUARE(0, 4);
    if (vectors > 1) KP_MULTIPLY_SQUARE(1, 5);
    if (vectors > 2) KP_MULTIPLY_SQUARE(2, 6);
  }
  _tile_stored(0, to, bytes);
  if (vectors > 1) _tile_stored(1, to + SIDE, bytes);
  if (vectors > 2) _tile_stored(2, to + (2 * (size_t)SIDE), bytes);
}

KP_INLINE void multiply_words(number type, stage which, int vectors, word_product p) {
  const size_t width = (size_t)vectors * SIDE, missing_steps = -p.steps % SIDE;
  /* They meet zeros, but leftover bits could be a NaN. */
  if (type == BFLOATS)
    memset(p.right + (p.steps * width), 0, missing_steps * width * sizeof *p.right);
  configure_registers();
  for (size_t first = 0; first < p.rows; first += KP_BLOCK_KEYS) {
    const size_t rows = kp_min(KP_BLOCK_KEYS, p.rows - first);
    __asm__ volatile("" ::: "memory"); /* GCC's tile loads and stores do not declare their memory */
    for (size_t row = 0; row < rows; row += SIDE) {
      multiply_squares(type, which, vectors, p, first + row, p.scratch + (row * width));
    }
    __asm__ volatile("" ::: "memory");
    for (size_t row = 0; row < rows; row++) {
      if (row % 8 == 0 && p.upcoming->pace) prefetch_some(p.upcoming);
      KP_UNROLL for (size_t lane = 0; lane < width; lane += SIDE) {
        const vec_bits sum = (vec_bits)vec_load(p.scratch + (row * width) + lane);
        const vec scale = vec_load(p.lane_scales + lane);
        write_sum(type, which, p, first + row, p.result + ((first + row) * width) + lane, sum,
                  scale, which == MIX ? vec_load(p.decay + lane) : scale);
      }
    }
  }
  _tile_release();
}
