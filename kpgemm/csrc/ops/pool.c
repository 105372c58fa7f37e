/* The largest or the average of each window of a channels-last image. kpgemm/shared/ops/pool.py
 * describes the tag. */
#include "kernels/pool/pool.h"

#include "driver/tasks.h"
#include "ops/window.h"

/* Reading a value takes about as long as this many vector multiply-adds. */
#define WORK_OF_VALUE 0.5

typedef struct {
  bool is_max, is_global, counts_padding, counts_window;
  kp_window window;
} pool;

static bool parse(const char **text, kp_op *op) {
  pool *self = op->state;
  kp_add_input(op, KP_FLOAT32);
  self->is_max = kp_take_word(text, ",mode=max");
  if (!self->is_max && !kp_take_word(text, ",mode=average")) return false;
  self->is_global = kp_take_word(text, ",global");
  if (self->is_global) return true;
  if (!kp_take_window(text, &self->window)) return false;
  self->window.ceil = kp_take_word(text, ",ceil");
  self->counts_padding = kp_take_word(text, ",counts-padding");
  self->counts_window = op->version >= 4 && kp_take_word(text, ",counts-window");
  self->window.is_pool = !(op->version >= 4 && kp_take_word(text, ",whole-windows"));
  return true;
}

static bool takes_rank(const pool *op, size_t rank) {
  return op->is_global ? rank == 3 || rank == 4 : rank == op->window.rank + 2;
}

static void pooled_shape(const pool *op, kp_axes x, kp_shape *output) {
  output->rank = x.rank;
  output->dims[0] = x.dims[0];
  output->dims[x.rank - 1] = x.dims[x.rank - 1];
  for (size_t i = 1; i + 1 < x.rank; i++) {
    output->dims[i] = op->is_global ? 1 : kp_window_outputs(&op->window, i - 1, x.dims[i]);
  }
}

/* What an average that counts the padding gives then depends on the model's opset. */
static bool is_smaller_than_window(const pool *op, kp_axes x) {
  kp_axis rows, columns;
  size_t ends[2];
  kp_place_window(&op->window, x.dims + 1, &rows, &columns, ends);
  return rows.first + (ptrdiff_t)kp_extent(&rows) > (ptrdiff_t)ends[0] ||
         columns.first + (ptrdiff_t)kp_extent(&columns) > (ptrdiff_t)ends[1];
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const pool *op = state;
  call->row_axes = 1;
  const kp_axes x = kp_tensor_axes(call->inputs);
  if (!takes_rank(op, x.rank)) return kp_fail(error, "the pool cannot take %zu axes", x.rank);
  kp_shape *output = &call->outputs->shape;
  pooled_shape(op, x, output);
  if (op->is_global) return true;
  if (!kp_check_window(&op->window, x.dims + 1, error)) return false;
  if (op->counts_padding && !op->window.ceil && kp_values(kp_axes_of(output)) &&
      is_smaller_than_window(op, x)) {
    return kp_fail(error, "the image is smaller than the pool's window; optimize the model again");
  }
  return true;
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  if (!takes_rank(state, inputs[0].rank)) return false;
  pooled_shape(state, kp_tensor_axes(inputs), &outputs->shape);
  return true;
}

typedef struct {
  const pool *op;
  const float *x;
  float *y;
  kp_axis rows, columns;
  size_t padded_ends[2];
  size_t channels, pixels;
} job;

/* The taps that an average divides by. */
static size_t counted_taps(const job *work, const kp_axis *axis, size_t output, kp_range inside) {
  if (work->op->counts_window) return axis->size;
  if (!work->op->counts_padding) return kp_length(inside);
  return kp_steps_inside(kp_window_start(axis, output), axis->dilation, axis->size,
                         work->padded_ends[axis == &work->columns])
      .end;
}

static size_t first_input(const kp_axis *axis, size_t output, kp_range taps) {
  return kp_length(taps) ? (size_t)kp_window_start(axis, output) + (taps.begin * axis->dilation)
                         : 0;
}

static void pool_row(const job *work, size_t line, kp_range outputs) {
  const kp_pool_kernels *kernels = kp_best_pool_kernels();
  const kp_axis *rows = &work->rows, *columns = &work->columns;
  const size_t image = kp_div(line, rows->output), row = line - (image * rows->output);
  const size_t channels = work->channels, row_step = columns->input * channels;
  const kp_range down = kp_taps_inside(rows, row);
  const float *x = work->x + (((image * rows->input) + first_input(rows, row, down)) * row_step);
  kp_pool_window window = {.rows = kp_length(down),
                           .row_step = rows->dilation * row_step,
                           .column_step = columns->dilation * channels,
                           .channels = channels};
  for (size_t column = outputs.begin; column < outputs.end; column++) {
    const kp_range across = kp_taps_inside(columns, column);
    float *y = work->y + (((line * columns->output) + column) * channels);
    window.x = x + (first_input(columns, column, across) * channels);
    window.columns = kp_length(across);
    if (work->op->is_max) {
      kernels->largest(&window, y);
    } else {
      const size_t taps =
          counted_taps(work, rows, row, down) * counted_taps(work, columns, column, across);
      kernels->scaled_sum(&window, 1 / (float)kp_max(taps, 1), y);
    }
  }
}

static kp_status run_pixels(void *arg, kp_range pixels, void *scratch) {
  (void)scratch;
  const job *work = arg;
  const size_t width = work->columns.output;
  for (size_t line = pixels.begin / width; line * width < pixels.end; line++) {
    pool_row(work, line, kp_part_of_line(pixels, line, width));
  }
  return KP_OK;
}

/* A global pool has few pixels, so its tasks share the channels: a unit is a block of an image's.
 */
enum { CHANNEL_BLOCK = 64 };

static kp_status run_channels(void *arg, kp_range units, void *scratch) {
  (void)scratch;
  const job *work = arg;
  const size_t channels = work->channels, blocks = kp_ceil_div(channels, CHANNEL_BLOCK);
  const size_t rows = work->rows.input, columns = work->columns.input;
  for (size_t unit = units.begin; unit < units.end; unit++) {
    const size_t image = unit / blocks, first = unit % blocks * CHANNEL_BLOCK;
    const kp_pool_window window = {.x = work->x + (image * rows * columns * channels) + first,
                                   .rows = rows,
                                   .columns = columns,
                                   .row_step = columns * channels,
                                   .column_step = channels,
                                   .channels = kp_min(CHANNEL_BLOCK, channels - first)};
    float *y = work->y + (image * channels) + first;
    if (work->op->is_max) {
      kp_best_pool_kernels()->largest(&window, y);
    } else {
      kp_best_pool_kernels()->scaled_sum(&window, 1 / (float)kp_max(rows * columns, 1), y);
    }
  }
  return KP_OK;
}

static kp_axis whole_axis(int64_t size) {
  return (kp_axis){(size_t)size, 1, (size_t)size, 1, 1, 0};
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_shape *shape = &call->outputs->shape;
  const pool *op = state;
  const kp_tensor *x = &call->inputs[0];
  job work = {.op = op,
              .x = x->data,
              .y = call->outputs->data,
              .channels = (size_t)x->dims[x->rank - 1],
              .pixels = kp_values((kp_axes){shape->rank - 1, shape->dims})};
  if (op->is_global) {
    work.rows = whole_axis(x->rank == 4 ? x->dims[1] : 1);
    work.columns = whole_axis(x->dims[x->rank - 2]);
  } else {
    kp_place_window(&op->window, x->dims + 1, &work.rows, &work.columns, work.padded_ends);
  }
  const size_t taps = work.rows.size * work.columns.size;
  if (trace) {
    *trace = (kp_trace){op->is_max ? "pool-max" : "pool-average", NULL, work.pixels, taps,
                        work.channels};
  }
  if (!work.pixels || !work.channels) return KP_OK;
  const double values = (double)work.pixels * (double)taps * (double)work.channels;
  const size_t tasks = kp_task_count(call->executor, WORK_OF_VALUE * values);
  if (op->is_global) {
    const size_t units = work.pixels * kp_ceil_div(work.channels, CHANNEL_BLOCK);
    return kp_share_out(call->executor, tasks, units, 0, run_channels, &work);
  }
  return kp_share_out(call->executor, tasks, work.pixels, 0, run_pixels, &work);
}

const kp_op_kind kp_pool_kind = {"pool", sizeof(pool), parse, plan, infer_shapes, run};
