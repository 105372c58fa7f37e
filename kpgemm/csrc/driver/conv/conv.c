#include "driver/conv/conv.h"

#include "driver/conv/block.h"
#include "kernels/basic/basic.h"

/* Moving a vector to or from memory takes about as long as this many multiply-adds. */
enum { MOVE_WORK = 12 };

typedef struct {
  const kp_conv *conv;
  const kp_conv_kernels *kernels;
  kp_tiling tiling;
  const kp_executor *product_executor; /* where the threads share each block instead */
  const char *arithmetic;
} job;

typedef struct {
  kp_range images, rows, columns, filters;
  size_t group;
} block_place;

static kp_range next_part(kp_cut cut, size_t *index) {
  const size_t rest = kp_div(*index, cut.parts), part = *index - (rest * cut.parts);
  *index = rest;
  return kp_part(cut, part);
}

/* The filters change last, so that weights which fit the buffer stay in it. */
static block_place place_of(const kp_tiling *tiling, size_t index) {
  block_place place;
  place.columns = next_part(tiling->columns, &index);
  place.rows = next_part(tiling->rows, &index);
  place.images = next_part(tiling->images, &index);
  place.filters = next_part(tiling->filters, &index);
  place.group = index;
  place.filters.begin += index * tiling->filters.total;
  place.filters.end += index * tiling->filters.total;
  return place;
}

static kp_axis part_of_axis(kp_axis axis, kp_range outputs) {
  axis.first = kp_window_start(&axis, outputs.begin);
  axis.output = kp_length(outputs);
  return axis;
}

/* Short runs in many planes are beyond the hardware's prefetcher, and stores miss one at a time. */
static void prefetch_planes(const float *corner, size_t plane_step, size_t planes, size_t pixels) {
  for (size_t plane = 0; plane < planes; plane++) {
    const float *y = corner + (plane * plane_step);
    for (size_t i = 0; i < pixels; i += KP_CACHE_LINE / sizeof *y) __builtin_prefetch(y + i, 0, 2);
    __builtin_prefetch(y + pixels - 1, 0, 2);
  }
}

/* Turns a block that was computed in scratch channels-first, and finishes it at `corner` in y. */
static void write_channels_first(const kp_conv_block *block, kp_steps y, size_t corner) {
  const kp_conv *conv = block->conv;
  const size_t filters = kp_length(block->filters), rows = block->rows.output;
  const size_t joined = block->columns.output == y.row ? rows : 1;
  const size_t pixels = joined * block->columns.output;
  for (size_t image = 0; image < kp_length(block->images); image++) {
    for (size_t row = 0; row < rows; row += joined) {
      const size_t at = corner + (image * y.image) + (row * y.row);
      const float *from =
          block->output.y + (image * block->y_steps.image) + (row * block->y_steps.row);
      if (joined < rows) prefetch_planes(conv->y + at, y.channel, filters, pixels);
      kp_basic()->transpose(from, filters, pixels, filters, conv->y + at, y.channel,
                            conv->residual ? conv->residual + at : NULL);
      const kp_output planes = {conv->y + at, y.channel, .activation = conv->activation};
      if (conv->residual) kp_activate_rows(kp_basic()->activate, &planes, filters, pixels);
    }
  }
}

static kp_steps steps_of_y(const kp_conv *conv) {
  return kp_dense_steps(conv->rows.output, conv->columns.output, conv->filters,
                        conv->writes_channels_first);
}

/* A block, and where it starts in y. One that is written channels-first goes through scratch. */
typedef struct {
  kp_conv_block block;
  size_t corner;
} placed_block;

static placed_block block_at(const job *work, const kp_conv_scratch *scratch, size_t index) {
  const kp_conv *conv = work->conv;
  const block_place place = place_of(&work->tiling, index);
  const kp_steps y = steps_of_y(conv);
  const size_t channels = kp_div(conv->channels, work->tiling.groups);
  const size_t corner = (place.images.begin * y.image) + (place.rows.begin * y.row) +
                        (place.columns.begin * y.column) + (place.filters.begin * y.channel);
  const kp_output whole = {conv->y, y.column, conv->bias, conv->residual, conv->activation};
  kp_conv_block block = {.conv = conv,
                         .tiling = &work->tiling,
                         .kernels = work->kernels,
                         .scratch = *scratch,
                         .images = place.images,
                         .rows = part_of_axis(conv->rows, place.rows),
                         .columns = part_of_axis(conv->columns, place.columns),
                         .first_channel = place.group * channels,
                         .channels = channels,
                         .filters = place.filters,
                         .output = kp_output_at(whole, corner, place.filters.begin),
                         .y_steps = y,
                         .executor = work->product_executor};
  if (conv->writes_channels_first) {
    block.output = (kp_output){scratch->upright_y, kp_length(place.filters), block.output.bias,
                               NULL, conv->residual ? (kp_nonlinearity){0} : conv->activation};
    block.y_steps = kp_dense_steps(kp_length(place.rows), kp_length(place.columns),
                                   kp_length(place.filters), false);
  }
  return (placed_block){block, corner};
}

static kp_status run_blocks(void *arg, kp_range blocks, void *memory) {
  job *work = arg;
  const kp_conv *conv = work->conv;
  const kp_conv_scratch scratch = kp_lay_out_scratch(conv, &work->tiling, &(kp_arena){memory, 0});
  const bool keeps_weights = kp_keeps_weights(conv, &work->tiling);
  placed_block next = block_at(work, &scratch, blocks.begin);
  for (size_t index = blocks.begin; index < blocks.end; index++) {
    placed_block own = next;
    if (index + 1 < blocks.end) {
      next = block_at(work, &scratch, index + 1);
      next.block.has_weights_at_hand =
          keeps_weights && next.block.filters.begin == own.block.filters.begin;
      own.block.next = &next.block;
    }
    const kp_conv_method *method = &kp_conv_methods[work->tiling.form];
    const kp_status status = (conv->has_stored_form ? method->run_stored : method->run)(&own.block);
    if (status != KP_OK) return status;
    if (conv->writes_channels_first) write_channels_first(&own.block, steps_of_y(conv), own.corner);
    if (index == 0) work->arithmetic = own.block.arithmetic;
  }
  return KP_OK;
}

/* That of the precision's last method, which multiplies in float32 as the floating-point forms do.
 */
static const char *plain_arithmetic(const kp_conv *conv) {
  const kp_method *const *method = kp_precisions[conv->filter.format.precision].methods;
  while (method[1]) method++;
  return (*method)->arithmetic;
}

/* A product's order of summing depends on its rows, so threads may only change the blocks of one
 * whose sums are exact. */
static void share_product(const kp_conv *conv, size_t threads, kp_tiling *tiling) {
  const bool is_exact = kp_sums_exactly(conv->filter.format.precision);
  const size_t pixels = conv->images * conv->rows.output * conv->columns.output;
  /* In place it needs no scratch, and its own driver prefetches from one block to the next. */
  const bool is_in_place = kp_multiplies_in_place(conv) && !conv->writes_channels_first;
  if (is_in_place || (is_exact && threads > 1 && pixels < threads * KP_SHARE_ROWS)) {
    tiling->images.parts = tiling->rows.parts = tiling->columns.parts = 1;
  } else if (is_exact) {
    kp_share_tiling(conv, threads, tiling);
  }
}

kp_status kp_convolve(const kp_conv *conv, const kp_tiling *tiling, const kp_executor *executor,
                      kp_trace *trace) {
  job work = {.conv = conv, .kernels = kp_best_conv_kernels(), .tiling = *tiling};
  const kp_conv_form form = tiling->form;
  const double moves = kp_tiling_bytes_moved(conv, &work.tiling) / sizeof(float);
  const size_t tasks =
      kp_task_count(executor, (kp_form_multiplications(conv, form) + (MOVE_WORK * moves)) /
                                  (double)work.kernels->lanes);
  const size_t threads = tasks > 1 ? kp_min(tasks, executor->threads) : 1;
  (form == KP_PRODUCT ? share_product : kp_share_tiling)(conv, threads, &work.tiling);
  const size_t blocks = kp_all_blocks(&work.tiling);
  if (form == KP_PRODUCT && !kp_shares_evenly(blocks, threads)) work.product_executor = executor;
  kp_arena needed = {0};
  kp_lay_out_scratch(conv, &work.tiling, &needed);
  const kp_status status = kp_share_out(executor, work.product_executor ? 1 : tasks, blocks,
                                        needed.used, run_blocks, &work);
  trace->layout = kp_conv_methods[form].name;
  trace->arithmetic = work.arithmetic ? work.arithmetic : plain_arithmetic(conv);
  return status;
}
