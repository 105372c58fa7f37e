/* The methods whose kernels convert x first: the integer ones, and AMX's. A row's scale and sums
 * depend on that row alone, so tasks may divide the rows and columns in any way. */
#include "driver/methods.h"
#include "driver/tasks.h"
#include "formats/panels.h"
#include "kernels/amx/amx.h"
#include "kernels/basic/basic.h"
#include "kernels/integer/integer.h"

/* Columns that are taken together: few where they are then activated, while they are in cache. */
enum { ACTIVATED_SPAN = 256, SPAN = 1024 };
/* Rows in a block: enough to hide the next weights' arrival, and few enough for y's lines. */
enum { MOST_BLOCK_ROWS = 256 };
/* The least in a block that passes small weights, which are then read from L2 once for each. */
static const size_t LEAST_PASSING_ROWS = 18;

typedef struct {
  const kp_problem *problem;
  const kp_staged_kernels *kernels;
  kp_segments segments;
  size_t block_rows;
  bool weights_stay; /* in L2, while small blocks of rows pass them */
} job;

/* Half of L2 holds a block of x, and the weights pass it in strips. Small weights stay there
 * instead, which leaves the rows as the traffic: each block then prefetches the next one's. */
static void plan(const kp_method *method, const kp_problem *problem, job *work) {
  const kp_staged_kernels *kernels = work->kernels = method->kernels;
  work->problem = problem;
  kp_find_segments(&problem->format, &work->segments);
  work->block_rows = problem->m;
  work->weights_stay = false;
  if (problem->m > kernels->tile_rows) {
    const size_t fitting =
        kp_div(kp_this_machine()->l2 / 2, kp_staged_stride(kernels, work->segments.depth));
    work->block_rows = kp_whole_steps(kp_min(fitting, MOST_BLOCK_ROWS), kernels->tile_rows);
  }
  if (!kernels->prefetches || problem->m < 2 * LEAST_PASSING_ROWS) return;
  const size_t l2 = kp_this_machine()->l2, n = problem->format.n;
  const size_t row_bytes =
      (problem->format.k + n + (problem->output.addend ? n : 0)) * sizeof(float);
  const size_t rows = kp_whole_steps(kp_div(l2 / 6, row_bytes), kernels->tile_rows);
  work->weights_stay = work->segments.count == 1 && problem->x_depth == 1 &&
                       problem->m >= 2 * rows && rows >= LEAST_PASSING_ROWS &&
                       work->segments.columns * work->segments.column_bytes <= l2 / 4;
  if (work->weights_stay) work->block_rows = kp_min(work->block_rows, rows);
}

/* A task's scratch. */
typedef struct {
  char *staged, **rows;
  float *row_scales, *factors, *column_scales, *upright_x;
  void *for_kernels;
} buffers;

__attribute__((always_inline)) static inline buffers lay_out(const job *work, kp_arena *scratch) {
  const kp_staged_kernels *kernels = work->kernels;
  const size_t rows = kp_min(work->problem->m, work->block_rows), depth = work->segments.depth;
  const size_t upright_rows = work->problem->x_depth == 1 ? 0 : rows;
  buffers own;
  own.staged = kp_carve(scratch, rows + kernels->tile_rows, kp_staged_stride(kernels, depth));
  own.rows = (char **)kp_carve(scratch, rows, sizeof *own.rows);
  if (own.rows) kp_place_rows(kernels, rows, depth, own.staged, own.rows);
  own.row_scales = kp_carve(scratch, rows, sizeof(float));
  own.factors = kp_carve(scratch, kp_round_up(depth + 1, KP_ROTATED), sizeof(float));
  own.column_scales = kp_carve(scratch, kp_min(work->segments.columns, SPAN), sizeof(float));
  own.upright_x = kp_carve(scratch, upright_rows, kp_padded_stride(depth) * sizeof(float));
  own.for_kernels = kp_carve(scratch, kp_round_up(depth + 1, KP_ROTATED), kernels->scratch_bytes);
  return own;
}

static inline kp_panels panels_of(const job *work, size_t segment, kp_range columns) {
  const kp_segments *shape = &work->segments;
  const char *start = (const char *)work->problem->w + (segment * shape->stride);
  return (kp_panels){.data = start + (columns.begin * shape->column_bytes),
                     .column_bytes = shape->column_bytes,
                     .first = segment * shape->feature_stride,
                     .depth = shape->depth,
                     .columns = kp_length(columns),
                     .sums = start + shape->sums + (columns.begin * sizeof(int32_t)),
                     .streams = shape->columns * shape->column_bytes > kp_this_machine()->l2 / 8};
}

/* A segment stores its columns' scales, and then its features' factors. */
static const float *read_scales(const job *work, size_t segment, kp_range scales, float *to) {
  if (!work->kernels->read_scales) return NULL;
  const kp_segments *shape = &work->segments;
  const char *start = (const char *)work->problem->w + (segment * shape->stride);
  work->kernels->read_scales(start + shape->mantissas, start + shape->exponents, scales, to);
  return to;
}

static kp_staged_rows rows_of(const job *work, const buffers *own, kp_range rows, size_t segment) {
  const kp_problem *problem = work->problem;
  const size_t k = problem->format.k, first = kp_min(segment * work->segments.depth, k);
  const size_t depth = kp_min(work->segments.depth, k - first);
  const float *x = problem->x + (rows.begin * problem->x_row) + (first * problem->x_depth);
  size_t stride = problem->x_row;
  if (problem->x_depth != 1) {
    stride = kp_padded_stride(work->segments.depth);
    kp_basic()->transpose(x, problem->x_depth, depth, kp_length(rows), own->upright_x, stride,
                          NULL);
    x = own->upright_x;
  }
  return (kp_staged_rows){kp_length(rows), own->rows, own->row_scales, x, stride, depth, NULL};
}

/* Lists the memory of the block after these rows. */
static kp_soon *expect_next(const job *work, kp_range rows, size_t end, kp_range columns,
                            kp_soon *soon) {
  const kp_problem *problem = work->problem;
  const size_t count = kp_min(work->block_rows, end - rows.end), k = problem->format.k;
  if (!work->weights_stay || count == 0) return NULL;
  const size_t stride = problem->output.stride, width = kp_length(columns);
  const kp_output next = kp_output_at(problem->output, (rows.end * stride) + columns.begin, 0);
  soon->count = soon->bytes = 0;
  kp_expect(soon, problem->x + (rows.end * problem->x_row), count, problem->x_row, k);
  kp_expect(soon, next.addend, count, stride, width);
  kp_expect(soon, next.y, count, stride, width);
  return kp_spread_over(soon, (double)(kp_length(rows) * work->segments.depth * width));
}

static void run_block(const job *work, const buffers *own, kp_range rows, size_t segment,
                      kp_range columns, kp_soon *soon, bool is_at_hand) {
  const kp_problem *problem = work->problem;
  const kp_segments *shape = &work->segments;
  const kp_range factors = {shape->columns, shape->columns + shape->depth};
  kp_staged_work step = {
      .x = rows_of(work, own, rows, segment),
      .factors = read_scales(work, segment, factors, own->factors),
      .w = panels_of(work, segment, columns),
      .output = kp_output_of_pass(problem->output, segment == 0, segment + 1 == shape->count),
      .soon = soon,
      .outputs_are_far =
          !is_at_hand && problem->m * problem->format.n * sizeof(float) > kp_this_machine()->l2 / 8,
      .scratch = own->for_kernels};
  step.w.streams &= !is_at_hand;
  work->kernels->stage(&step);

  const kp_output whole = kp_output_at(step.output, rows.begin * step.output.stride, 0);
  const bool activates = !kp_tiles_activate(whole.activation);
  for (size_t column = columns.begin; column < columns.end; column += step.w.columns) {
    const kp_range span = {column,
                           kp_min(column + (activates ? ACTIVATED_SPAN : SPAN), columns.end)};
    step.w = panels_of(work, segment, span);
    step.w.streams &= !is_at_hand;
    step.w.scales = read_scales(work, segment, span, own->column_scales);
    step.output = kp_output_at(whole, column, column);
    work->kernels->accumulate(&step);
    if (activates)
      kp_activate_rows(work->kernels->activate, &step.output, step.x.count, step.w.columns);
  }
}

static void run_region(const void *arg, kp_range tiles, kp_range columns, void *scratch) {
  const job *work = arg;
  const size_t tile_rows = work->kernels->tile_rows,
               end = kp_min(tiles.end * tile_rows, work->problem->m);
  const buffers own = lay_out(work, &(kp_arena){scratch, 0});
  kp_range rows = {0, tiles.begin * tile_rows};
  kp_soon soon;
  for (bool is_at_hand = work->problem->has_weights_at_hand; rows.end < end;
       is_at_hand = work->weights_stay) {
    rows.begin = rows.end;
    rows.end =
        kp_min(rows.begin + kp_next_block(end - rows.begin, work->block_rows, tile_rows), end);
    for (size_t segment = 0; segment < work->segments.count; segment++) {
      run_block(work, &own, rows, segment, columns, expect_next(work, rows, end, columns, &soon),
                is_at_hand);
    }
  }
}

static kp_status run(const kp_method *method, const kp_problem *problem,
                     const kp_executor *executor) {
  job work;
  plan(method, problem, &work);
  kp_arena needed = {0};
  lay_out(&work, &needed);
  const kp_regions regions = {kp_ceil_div(problem->m, work.kernels->tile_rows), work.kernels->strip,
                              needed.used, run_region, &work};
  return kp_run_regions(method, problem, executor, &regions);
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
static bool amx_suits(const kp_method *self, const kp_machine *machine, const kp_problem *problem) {
  (void)self, (void)machine;
  const double work = (double)problem->m * (double)problem->format.k * (double)problem->format.n;
  return problem->m > 4 && problem->format.k >= 32 && work >= 0x1p17 && kp_may_use_amx();
}

/* The last panel's last load must end within the weight. */
static bool amx_suits_int8(const kp_method *self, const kp_machine *machine,
                           const kp_problem *problem) {
  kp_segments shape;
  kp_find_segments(&problem->format, &shape);
  const size_t beyond = (-shape.depth % KP_ROTATED) * KP_INTEGER_PANEL;
  return shape.mantissas + beyond <= shape.stride && amx_suits(self, machine, problem);
}

/* On less, splitting both operands costs more than the faster arithmetic saves. */
static bool amx_suits_split(const kp_method *self, const kp_machine *machine,
                            const kp_problem *problem) {
  const kp_format *format = &problem->format;
  return problem->m >= 64 && format->k >= 256 && format->n >= 256 &&
         kp_has_fair_norm(format, problem->w) && amx_suits(self, machine, problem);
}

/* On less, writing and reading the rows' notes costs more than the faster arithmetic saves. */
static bool pairs_suit(const kp_method *self, const kp_machine *machine,
                       const kp_problem *problem) {
  (void)self, (void)machine;
  kp_segments shape;
  kp_find_segments(&problem->format, &shape);
  return shape.depth > 128 && shape.depth * shape.columns >= 0x4000;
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
const kp_method kp_by_int8_pairs_avx512 = {"AVX-512 pairs", "+int8",    1.2F,
                                           KP_AVX512,       pairs_suit, ON(kp_int8_pairs_avx512)};
const kp_method kp_by_int8_avx512 = {"AVX-512", "+int8", 0.95F, KP_AVX512, ON(kp_int8_avx512)};
const kp_method kp_by_int8_avx_vnni = {"AVX-VNNI", "+int8", 3.4F, KP_AVX2 | KP_AVX_VNNI,
                                       ON(kp_int8_avx_vnni)};
const kp_method kp_by_int8_pairs_avx2 = {"AVX2 pairs", "+int8",    1.6F,
                                         KP_AVX2,      pairs_suit, ON(kp_int8_pairs_avx2)};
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
