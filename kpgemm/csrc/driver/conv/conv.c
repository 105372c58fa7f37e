#include "driver/conv/conv.h"

#include <math.h>
#include <stdatomic.h>

#include "driver/conv/block.h"
#include "driver/tasks.h"
#include "kernels/basic/basic.h"

/* Moving a vector to or from memory takes about as long as this many multiply-adds. */
enum { MOVE_WORK = 8 };

typedef struct {
  const kp_conv *conv;
  const kp_conv_kernels *kernels;
  kp_tiling tiling;
  size_t tasks;
  const kp_executor *product_executor; /* where the threads share each block instead */
  const char *arithmetic;
  _Atomic kp_status status;
} job;

typedef struct {
  kp_range images, rows, columns, filters;
  size_t group;
} block_place;

void kp_conv_activate(kp_conv_activation activation, float *values, size_t count) {
  if (activation.common) kp_basic()->activate(activation.common, values, count);
  if (activation.rectifier) {
    kp_best_conv_kernels()->rectify(activation.rectifier, activation.slope, values, count);
  }
}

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

/* Moves ReLU and ReLU6 into the kernels' clamp, and returns what is left to do afterwards. */
static kp_conv_activation fold_into_clamp(kp_conv_activation activation, kp_conv_output *output) {
  if (activation.common != KP_RELU && activation.rectifier != KP_RELU6) return activation;
  output->low = 0;
  if (activation.rectifier == KP_RELU6) output->high = 6;
  return (kp_conv_activation){0};
}

static void activate_block(const kp_conv_block *block, kp_conv_activation activation) {
  if (!activation.common && !activation.rectifier) return;
  const kp_steps y = block->y_steps;
  const size_t filters = kp_length(block->filters), columns = block->columns.output;
  const size_t joined = filters == y.column ? columns : 1;
  for (size_t image = 0; image < kp_length(block->images); image++) {
    for (size_t row = 0; row < block->rows.output; row++) {
      float *values = block->output.y + (image * y.image) + (row * y.row);
      for (size_t column = 0; column < columns; column += joined) {
        kp_conv_activate(activation, values + (column * y.column), joined * filters);
      }
    }
  }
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
      for (size_t filter = 0; conv->residual && filter < filters; filter++) {
        kp_conv_activate(conv->activation, conv->y + at + (filter * y.channel), pixels);
      }
    }
  }
}

static kp_status run_form(const job *work, kp_conv_block *block, kp_conv_activation activation,
                          const char **arithmetic) {
  const kp_conv_form form = work->tiling.form;
  kp_status status = KP_OK;
  if (form == KP_PRODUCT) {
    status = kp_run_product(block, activation.common, work->product_executor, arithmetic);
    activation.common = KP_NO_ACTIVATION;
  } else {
    activation = fold_into_clamp(activation, &block->output);
    if (form == KP_DIRECT) kp_run_direct(block);
    if (form == KP_DEPTHWISE) kp_run_depthwise(block);
    if (kp_is_winograd(form)) kp_run_winograd(block);
  }
  activate_block(block, activation);
  return status;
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
  kp_conv_block block = {
      .conv = conv,
      .tiling = &work->tiling,
      .kernels = work->kernels,
      .scratch = *scratch,
      .images = place.images,
      .rows = part_of_axis(conv->rows, place.rows),
      .columns = part_of_axis(conv->columns, place.columns),
      .first_channel = place.group * channels,
      .channels = channels,
      .filters = place.filters,
      .output = {conv->y + corner, conv->bias ? conv->bias + place.filters.begin : NULL,
                 conv->residual ? conv->residual + corner : NULL, -INFINITY, INFINITY},
      .y_steps = y};
  if (conv->writes_channels_first) {
    block.output.y = scratch->upright_y;
    block.output.addend = NULL;
    block.y_steps = kp_dense_steps(kp_length(place.rows), kp_length(place.columns),
                                   kp_length(place.filters), false);
  }
  return (placed_block){block, corner};
}

static kp_status run_blocks(job *work, const kp_conv_scratch *scratch, kp_range blocks) {
  const kp_conv *conv = work->conv;
  const bool turns = conv->writes_channels_first;
  const bool keeps_weights = kp_keeps_weights(conv, &work->tiling);
  const kp_conv_activation activation =
      turns && conv->residual ? (kp_conv_activation){0} : conv->activation;
  placed_block next = block_at(work, scratch, blocks.begin);
  for (size_t index = blocks.begin; index < blocks.end; index++) {
    placed_block own = next;
    if (index + 1 < blocks.end) {
      next = block_at(work, scratch, index + 1);
      next.block.has_weights_at_hand =
          keeps_weights && next.block.filters.begin == own.block.filters.begin;
      own.block.next = &next.block;
    }
    const char *arithmetic = NULL;
    const kp_status status = run_form(work, &own.block, activation, &arithmetic);
    if (status != KP_OK) return status;
    if (turns) write_channels_first(&own.block, steps_of_y(conv), own.corner);
    if (index == 0) work->arithmetic = arithmetic;
  }
  return KP_OK;
}

static void run_task(void *arg, size_t task) {
  job *work = arg;
  kp_scratch holder;
  void *memory =
      kp_take_scratch(&holder, kp_conv_scratch_bytes(work->conv, &work->tiling, work->kernels));
  const kp_conv_scratch scratch =
      kp_lay_out_scratch(work->conv, &work->tiling, work->kernels, memory);
  const kp_range blocks = kp_share_of(kp_all_blocks(&work->tiling), work->tasks, task);
  const kp_status status = memory ? run_blocks(work, &scratch, blocks) : KP_NO_MEMORY;
  if (status != KP_OK) work->status = status;
  kp_free_scratch(&holder);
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
  /* A product's order of summing depends on its rows, so its blocks are never cut for threads. */
  if (form != KP_PRODUCT) kp_share_tiling(conv, threads, &work.tiling);
  const size_t blocks = kp_all_blocks(&work.tiling);
  work.tasks = kp_min(tasks, blocks);
  if (form == KP_PRODUCT && !kp_shares_evenly(blocks, threads)) {
    work.tasks = 1;
    work.product_executor = executor;
  }
  kp_run_tasks(executor, work.tasks, run_task, &work);
  trace->layout = kp_conv_form_names[form];
  trace->arithmetic = work.arithmetic;
  return work.status;
}
