/* The methods whose kernels convert x first: the integer ones, and AMX's. A row's scale and sums
 * depend on that row alone, so tasks may divide the rows and columns in any way. */
#include "driver/methods.h"
#include "driver/tasks.h"
#include "formats/panels.h"
#include "kernels/amx/amx.h"
#include "kernels/basic/basic.h"
#include "kernels/integer/integer.h"

/* Columns that are activated together, while they are in cache. */
enum { SPAN = 256 };
/* Rows in a block: enough to hide the next weights' arrival, and few enough for y's lines. */
enum { MOST_BLOCK_ROWS = 256 };
/* Kernels may pad a staged row to a multiple of this many features. */
enum { STAGED_STEP = 32 };

typedef struct {
  const kp_problem *problem;
  const kp_staged_kernels *kernels;
  kp_segments segments;
  size_t staged_stride, block_rows;
} job;

/* Half of L2 holds a block of x, and the weights pass it in strips. */
static void plan(const kp_method *method, const kp_problem *problem, job *work) {
  const kp_format *format = &problem->format;
  const kp_staged_kernels *kernels = work->kernels = method->kernels;
  work->problem = problem;
  work->segments = kp_segments_of(kp_element_bytes(format->precision), format->k, format->n);
  const size_t row_bytes = kp_round_up(work->segments.depth, STAGED_STEP) * kernels->x_bytes;
  work->staged_stride = kp_padded_stride(row_bytes / sizeof(float)) * sizeof(float);
  work->block_rows = problem->m;
  if (problem->m > kernels->tile_rows) {
    const size_t fitting = kp_div(kp_this_machine()->l2 / 2, work->staged_stride);
    work->block_rows = kp_whole_steps(kp_min(fitting, MOST_BLOCK_ROWS), kernels->tile_rows);
  }
}

static void multiply_block(const job *work, const kp_staged_block *block, size_t row,
                           kp_range columns) {
  const kp_problem *problem = work->problem;
  const bool first = block->segment == 0, last = block->segment + 1 == work->segments.count;
  const size_t corner = row * problem->y_row;
  kp_staged_output output = {.columns = columns,
                             .y = problem->y + corner,
                             .y_stride = problem->y_row,
                             .bias = first ? problem->bias : NULL,
                             .addend = problem->y + corner,
                             .relu = last && problem->activation == KP_RELU};
  if (first) output.addend = problem->residual ? problem->residual + corner : NULL;
  if (!last || problem->activation <= KP_RELU) {
    work->kernels->multiply(block, &output);
    return;
  }
  for (size_t column = columns.begin; column < columns.end; column += SPAN) {
    output.columns = (kp_range){column, kp_min(column + SPAN, columns.end)};
    work->kernels->multiply(block, &output);
    for (size_t i = 0; i < block->rows; i++) {
      work->kernels->activate(problem->activation, output.y + (i * output.y_stride) + column,
                              kp_length(output.columns));
    }
  }
}

static bool run_region(const void *arg, kp_range tiles, kp_range columns) {
  const job *work = arg;
  const kp_problem *problem = work->problem;
  const kp_staged_kernels *kernels = work->kernels;
  const size_t depth = work->segments.depth, tile_rows = kernels->tile_rows;
  const kp_range rows = {tiles.begin * tile_rows, kp_min(tiles.end * tile_rows, problem->m)};
  const size_t room = kp_min(kp_length(rows), work->block_rows) + tile_rows;
  const size_t staged = room * work->staged_stride;
  const size_t own = kp_round_up(depth, KP_CACHE_LINE) * kernels->scratch_bytes;
  const size_t upright_stride = problem->x_depth == 1 ? 0 : kp_padded_stride(depth);
  kp_scratch memory;
  char *scratch =
      kp_take_scratch(&memory, staged + own + (room * (upright_stride + 1) * sizeof(float)));
  if (!scratch) return false;
  float *upright = (float *)(scratch + staged + own);
  kp_staged_block block = {
      .format = &problem->format,
      .first_column = columns.begin,
      .w = problem->w,
      .segments = work->segments,
      .outputs_are_far = problem->m * problem->format.n * sizeof(float) > kp_this_machine()->l2 / 8,
      .streams = work->segments.bytes > kp_this_machine()->l2 / 8,
      .x_stride = upright_stride ? upright_stride : problem->x_row,
      .staged = scratch,
      .staged_stride = work->staged_stride,
      .row_scales = upright + (room * upright_stride),
      .scratch = scratch + staged};
  for (size_t row = rows.begin; row < rows.end; row += block.rows) {
    block.rows = kp_min(kp_next_block(rows.end - row, work->block_rows, tile_rows), rows.end - row);
    for (block.segment = 0; block.segment < work->segments.count; block.segment++) {
      const size_t first = kp_min(block.segment * depth, problem->format.k);
      block.depth = kp_min(depth, problem->format.k - first);
      block.x = problem->x + (row * problem->x_row) + (first * problem->x_depth);
      if (upright_stride) {
        kp_basic()->transpose(block.x, problem->x_depth, block.depth, block.rows, upright,
                              upright_stride, NULL);
        block.x = upright;
      }
      kernels->stage(&block);
      multiply_block(work, &block, row, columns);
    }
  }
  kp_free_scratch(&memory);
  return true;
}

static kp_status run(const kp_method *method, const kp_problem *problem,
                     const kp_executor *executor) {
  job work;
  plan(method, problem, &work);
  return kp_run_regions(method, problem, executor, kp_ceil_div(problem->m, work.kernels->tile_rows),
                        work.kernels->strip, run_region, &work);
}

static kp_block_sizes blocks(const kp_method *method, const kp_problem *problem) {
  job work;
  plan(method, problem, &work);
  const size_t m = problem->m, n = problem->format.n, tile_rows = work.kernels->tile_rows;
  return (kp_block_sizes){kp_min(kp_next_block(m, work.block_rows, tile_rows), m),
                          kp_min(work.segments.depth, problem->format.k), n, kp_min(tile_rows, m),
                          kp_min(work.kernels->strip, n)};
}

#define ON(descriptor) .run = run, .blocks = blocks, .kernels = &(descriptor)

#if defined(__x86_64__)
/* On fewer rows, or less work than sets up the registers, the vector tiles are faster. */
static bool amx_suits(const kp_machine *machine, const kp_problem *problem) {
  (void)machine;
  const double work = (double)problem->m * (double)problem->format.k * (double)problem->format.n;
  return problem->m > 4 && problem->format.k >= 32 && work >= 0x1p17 && kp_may_use_amx();
}

/* The last panel's last load must end within the weight. */
static bool amx_suits_int8(const kp_machine *machine, const kp_problem *problem) {
  const kp_segments shape = kp_segments_of(1, problem->format.k, problem->format.n);
  const size_t beyond = (-shape.depth % KP_ROTATED) * KP_INTEGER_PANEL;
  return shape.mantissas + beyond <= shape.bytes && amx_suits(machine, problem);
}

/* On less, splitting both operands costs more than the faster arithmetic saves. */
static bool amx_suits_split(const kp_machine *machine, const kp_problem *problem) {
  const kp_format *format = &problem->format;
  return problem->m >= 64 && format->k >= 256 && format->n >= 256 &&
         kp_has_fair_norm(format, problem->w) && amx_suits(machine, problem);
}

const kp_method kp_by_split_amx = {
    "AMX",           "+amx+f32-fast", 1.2F, KP_AVX512 | KP_AMX | KP_AVX512_BF16,
    amx_suits_split, ON(kp_split_amx)};
const kp_method kp_by_bf16_amx = {
    "AMX", "+amx+bf16", 3.2F, KP_AVX512 | KP_AMX | KP_AVX512_BF16, amx_suits, ON(kp_bf16_amx)};
const kp_method kp_by_int8_amx = {"AMX",          "+amx+int8",    5.5F, KP_AVX512 | KP_AMX,
                                  amx_suits_int8, ON(kp_int8_amx)};
const kp_method kp_by_int8_avx512_vnni = {"AVX-512 VNNI", "+int8", 3.4F, KP_AVX512 | KP_AVX512_VNNI,
                                          ON(kp_int8_avx512_vnni)};
const kp_method kp_by_int8_avx512 = {"AVX-512", "+int8", 0.95F, KP_AVX512, ON(kp_int8_avx512)};
const kp_method kp_by_int8_avx_vnni = {"AVX-VNNI", "+int8", 3.4F, KP_AVX2 | KP_AVX_VNNI,
                                       ON(kp_int8_avx_vnni)};
const kp_method kp_by_int8_avx2 = {"AVX2", "+int8", 1.3F, KP_AVX2, ON(kp_int8_avx2)};
const kp_method kp_by_int16_avx512_vnni = {"AVX-512 VNNI", "+int16", 1.8F,
                                           KP_AVX512 | KP_AVX512_VNNI, ON(kp_int16_avx512_vnni)};
const kp_method kp_by_int16_avx512 = {"AVX-512", "+int16", 1, KP_AVX512, ON(kp_int16_avx512)};
const kp_method kp_by_int16_avx_vnni = {"AVX-VNNI", "+int16", 1.8F, KP_AVX2 | KP_AVX_VNNI,
                                        ON(kp_int16_avx_vnni)};
const kp_method kp_by_int16_avx2 = {"AVX2", "+int16", 1.35F, KP_AVX2, ON(kp_int16_avx2)};
#elif defined(__aarch64__)
const kp_method kp_by_int8_neon_i8mm = {"smmla", "+int8", 4.5F, KP_NEON_DOT | KP_NEON_I8MM,
                                        ON(kp_int8_neon_i8mm)};
const kp_method kp_by_int8_neon_dot = {"sdot", "+int8", 3.4F, KP_NEON_DOT, ON(kp_int8_neon_dot)};
const kp_method kp_by_int8_neon = {"smlal", "+int8", 0.7F, KP_NEON, ON(kp_int8_neon)};
const kp_method kp_by_int16_neon = {"smlal", "+int16", 0.7F, KP_NEON, ON(kp_int16_neon)};
#endif
const kp_method kp_by_int8_portable = {"portable", "+int8", 0.3F, ON(kp_int8_portable)};
const kp_method kp_by_int16_portable = {"portable", "+int16", 0.3F, ON(kp_int16_portable)};
