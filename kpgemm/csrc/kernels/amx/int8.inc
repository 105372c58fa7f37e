/* int8: the panels are read in place. A short last block is read whole, and what follows it in
 * the weight meets zeros. */
#include "kernels/integer/quantize.inc"

#include "kernels/integer/activate.inc"
#include "kernels/integer/output.inc"
#include "kernels/integer/points.inc"

static void stage_int8(const kp_staged_work *work) { quantize(work, BYTES, SIDE); }

static void stage_int8_tiles(const kp_tile_line *line) { quantize_tiles(line, BYTES, SIDE); }

static void read_int8_scales(const char *mantissas, const char *exponents, kp_range scales,
                             float *to) {
  read_scales(&KP_INT8_SCHEME, mantissas, exponents, scales, to);
}

KP_INLINE void write_int8_rows(int rows, vec_bits (*from)[2], const kp_staged_work *work,
                               size_t row, size_t column) {
  integer_sums sums;
  KP_UNROLL for (int i = 0; i < rows; i++) {
    sums[i][0] = from[i][0];
    sums[i][1] = from[i][1];
  }
  const tile_output output = output_of_tile(work, row, column);
  write_integer_sums(rows, 2, sums, &output);
}

static void multiply_int8(const kp_staged_work *work) {
  const kp_panels *panels = &work->w;
  for (size_t column = 0; column < panels->columns; column += TILE) {
    const char *first = panels->data + (column * panels->column_bytes) + (panels->first * SIDE);
    const strip w = strip_at(panels, column, 1, first, SIDE * panels->column_bytes,
                             kp_ceil_div(panels->depth, KP_CACHE_LINE));
    for (size_t row = 0; row < work->x.count; row += TILE) {
      tile_sums sums;
      multiply_tile(INT8, &work->x, row, w, &sums);
      const size_t rows = kp_min(TILE, work->x.count - row);
      size_t i = 0;
      for (; i + 4 <= rows; i += 4) write_int8_rows(4, sums.integers + i, work, row + i, column);
      for (; i < rows; i++) write_int8_rows(1, sums.integers + i, work, row + i, column);
    }
  }
}

/* Whether each register's rows are neighbours, so that one load takes them. */
static bool lie_in_order(const kp_staged_rows *x) {
  bool in_order = true;
  for (size_t i = 0; i < x->count; i++) {
    in_order &= i % SIDE == 0 || x->at[i] == x->at[i - 1] + KP_CACHE_LINE;
  }
  return in_order;
}

/* Copies the rows of the tile from `row` on to scratch, in order, and multiplies those. */
static void gather_and_multiply(const kp_staged_work *work, size_t row) {
  const size_t bytes = kp_ceil_div(work->w.depth, KP_CACHE_LINE) * REGISTER_BYTES;
  char *at[TILE];
  kp_staged_work tile = *work;
  tile.x = (kp_staged_rows){
      .count = kp_min(TILE, work->x.count - row), .at = at, .scales = work->x.scales + row};
  tile.output = kp_output_at(work->output, row * work->output.stride, 0);
  for (size_t i = 0; i < tile.x.count; i++) {
    at[i] = (char *)work->scratch + (i / SIDE * bytes) + (i % SIDE * KP_CACHE_LINE);
    for (size_t line = 0; line < bytes; line += REGISTER_BYTES) {
      memcpy(at[i] + line, work->x.at[row + i] + line, KP_CACHE_LINE);
    }
  }
  multiply_int8(&tile);
}

static void accumulate_int8(const kp_staged_work *work) {
  configure_registers();
  if (lie_in_order(&work->x)) {
    multiply_int8(work);
  } else {
    for (size_t row = 0; row < work->x.count; row += TILE) gather_and_multiply(work, row);
  }
  _tile_release();
}

const kp_staged_kernels kp_int8_amx = {.tile_rows = TILE,
                                       .strip = TILE,
                                       .x_bytes = 1,
                                       .scratch_bytes = TILE,
                                       .interleaved = SIDE,
                                       .read_scales = read_int8_scales,
                                       .stage = stage_int8,
                                       .stage_tiles = stage_int8_tiles,
                                       .accumulate = accumulate_int8,
                                       .activate = activate_quickly};
