/* The loop that all types share. x is staged as (m/16, k/line, 16, line) and a panel lies as
 * (k/line, 16, line), where a line is 64 bytes, so each load reads 1 KiB in one piece. A load
 * always reads 16 rows: those past the block's last hold anything, and their sums are never used.
 */

enum { SIDE = 16, TILE = 2 * SIDE, REGISTER_BYTES = SIDE * KP_CACHE_LINE };

typedef union {
  vec floats[TILE][2];
  vec_bits integers[TILE][2];
} tile_sums;

/* In each call, since the host's own kernels use these threads too. */
KP_INLINE void configure_registers(void) {
  /* Static, since GCC's intrinsic declares that it reads only 8 of these bytes. */
  static const struct {
    uint8_t palette, zero[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&config);
}

typedef struct {
  const char *panels;
  size_t panel_stride, steps;
  bool has_two_panels;
  /* The two panels that come next, as integers since they may lie past the weight; or 0. */
  uintptr_t next, next_stride;
} strip;

/* The strip from `column` on of weights of `element` bytes, which AMX reads at `panels`. */
KP_INLINE strip strip_at(const kp_panels *w, size_t column, size_t element, const char *panels,
                         size_t panel_stride, size_t steps) {
  const uintptr_t next =
      (uintptr_t)w->data + ((column + TILE) * w->column_bytes) + (w->first * SIDE * element);
  return (strip){panels,
                 panel_stride,
                 steps,
                 w->columns - column > SIDE,
                 w->streams ? next : 0,
                 SIDE * w->column_bytes};
}

/* A split value is two bfloat16s, and each step then has a register of each. Low times low is
 * dropped. In this order, only one of x and the weights is loaded anew for a later product. */
typedef enum { INT8, BF16, SPLIT } arithmetic;
enum { X_LOW = 0, X_HIGH = REGISTER_BYTES, W_HIGH = 0, W_LOW = REGISTER_BYTES };

KP_INLINE size_t parts_of(arithmetic kind) { return kind == SPLIT ? 2 : 1; }

#define KP_DOT(kind, sum, x, w)                    \
  do {                                             \
    if ((kind) == INT8) _tile_dpbssd(sum, x, w);   \
    if ((kind) != INT8) _tile_dpbf16ps(sum, x, w); \
  } while (0)

/* A null operand is in its registers already. */
KP_INLINE void multiply_step(arithmetic kind, bool is_tall, bool is_wide, const char *x,
                             ptrdiff_t x_stride, const char *w, size_t w_stride) {
  if (x) _tile_loadd(4, x, KP_CACHE_LINE);
  if (w) _tile_loadd(6, w, KP_CACHE_LINE);
  KP_DOT(kind, 0, 4, 6);
  if (is_wide && w) _tile_loadd(7, w + w_stride, KP_CACHE_LINE);
  if (is_wide) KP_DOT(kind, 1, 4, 7);
  if (is_tall && x) _tile_loadd(5, x + x_stride, KP_CACHE_LINE);
  if (is_tall) KP_DOT(kind, 2, 5, 6);
  if (is_tall && is_wide) KP_DOT(kind, 3, 5, 7);
}

KP_INLINE void multiply_registers(arithmetic kind, bool is_tall, bool is_wide, const char *x,
                                  ptrdiff_t x_stride, strip w, size_t next_lines) {
  const size_t step = parts_of(kind) * REGISTER_BYTES;
  for (size_t at = 0; at < w.steps * step; at += step) {
    for (size_t line = 0; line < next_lines; line++, w.next += KP_CACHE_LINE) {
      prefetch_to_l2(w.next);
      prefetch_to_l2(w.next + w.next_stride);
    }
    multiply_step(kind, is_tall, is_wide, x + at, x_stride, w.panels + at, w.panel_stride);
    if (kind != SPLIT) continue;
    multiply_step(kind, is_tall, is_wide, x + at + X_HIGH, x_stride, NULL, 0);
    multiply_step(kind, is_tall, is_wide, NULL, 0, w.panels + at + W_LOW, w.panel_stride);
  }
}

/* The sums of up to TILE rows from `row` on. The block's tiles share the prefetching of the next
 * strip into L2. */
KP_INLINE void multiply_tile(arithmetic kind, const kp_staged_rows *rows, size_t row, strip w,
                             tile_sums *sums) {
  const size_t all = parts_of(kind) * SIDE; /* lines of a panel in a step */
  const size_t lines = kp_ceil_div(all, kp_ceil_div(rows->count, TILE)), done = row / TILE * lines;
  const size_t next_lines = w.next && done < all ? kp_min(lines, all - done) : 0;
  w.next += done * w.steps * KP_CACHE_LINE;
  const bool is_tall = rows->count - row > SIDE;
  const char *x = rows->at[row];
  const ptrdiff_t x_stride = is_tall ? rows->at[row + SIDE] - x : 0;
  __asm__ volatile("" ::: "memory"); /* GCC's tile loads do not declare that they read memory */
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  if (is_tall && w.has_two_panels) {
    multiply_registers(kind, true, true, x, x_stride, w, next_lines);
  } else {
    multiply_registers(kind, is_tall, w.has_two_panels, x, x_stride, w, next_lines);
  }
  _tile_stored(0, &sums->floats[0][0], sizeof *sums->floats);
  _tile_stored(1, &sums->floats[0][1], sizeof *sums->floats);
  if (is_tall) _tile_stored(2, &sums->floats[SIDE][0], sizeof *sums->floats);
  if (is_tall) _tile_stored(3, &sums->floats[SIDE][1], sizeof *sums->floats);
}
