/* Enlarges a channels-last image by whole factors. kpgemm/shared/ops/resize.py describes the tag.
 */
#include <string.h>

#include "driver/tasks.h"
#include "kernels/pool/pool.h"
#include "ops/window.h"

/* Writing a value takes about as long as this many vector multiply-adds. */
#define WORK_OF_VALUE 0.5

typedef enum { NEAREST, LINEAR, LINEAR_CORNERS, MODES } resize_mode;

typedef struct {
  resize_mode mode;
  size_t rank, scales[KP_MOST_IMAGE_AXES];
} resize;

static bool parse(const char **text, kp_op *op) {
  static const char *const names[MODES] = {"nearest", "linear", "linear-corners"};
  resize *self = op->state;
  size_t mode = 0;
  kp_add_input(op, KP_FLOAT32);
  if (!kp_take(text, ",mode=") || !kp_take_name(text, names, MODES, &mode)) return false;
  self->mode = (resize_mode)mode;
  self->rank = kp_take_sizes(text, ",scales=", 1, KP_MOST_IMAGE_AXES, self->scales);
  return self->rank > 0;
}

/* A size that overflows becomes unknown. */
static bool resized_shape(const resize *op, kp_axes x, kp_shape *output) {
  if (x.rank != op->rank + 2) return false;
  output->rank = x.rank;
  memcpy(output->dims, x.dims, x.rank * sizeof *x.dims);
  for (size_t i = 0; i < op->rank; i++) {
    int64_t *size = &output->dims[1 + i];
    if (*size < 0 || __builtin_mul_overflow(*size, op->scales[i], size)) *size = KP_UNKNOWN;
  }
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  call->row_axes = 1;
  return resized_shape(state, kp_tensor_axes(call->inputs), &call->outputs->shape) ||
         kp_fail(error, "the resize cannot take %zu axes", call->inputs[0].rank);
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  return resized_shape(state, kp_tensor_axes(inputs), &outputs->shape);
}

typedef struct {
  size_t input, scale;
} scaled_axis;

/* The two inputs around an output, and the second one's share. */
typedef struct {
  size_t before, after;
  float share;
} neighbours;

static neighbours neighbours_of(resize_mode mode, scaled_axis axis, size_t output) {
  if (mode == NEAREST) return (neighbours){kp_div(output, axis.scale), 0, 0};
  const size_t last = axis.input - 1, last_output = (axis.input * axis.scale) - 1;
  double at = mode == LINEAR ? (((double)output + 0.5) / (double)axis.scale) - 0.5
                             : (double)output * (double)last / (double)kp_max(last_output, 1);
  if (at < 0) at = 0;
  const size_t before = kp_min((size_t)at, last);
  return (neighbours){before, kp_min(before + 1, last), (float)(at - (double)before)};
}

typedef struct {
  resize_mode mode;
  const float *x;
  float *y;
  scaled_axis rows, columns;
  size_t channels, pixels;
} job;

static void resize_row(const job *work, size_t line, kp_range outputs) {
  const kp_pool_kernels *kernels = kp_best_pool_kernels();
  const size_t channels = work->channels, row_step = work->columns.input * channels;
  const size_t height = work->rows.input * work->rows.scale, image = kp_div(line, height);
  const neighbours down = neighbours_of(work->mode, work->rows, line - (image * height));
  const float *above = work->x + (((image * work->rows.input) + down.before) * row_step);
  const float *below = work->x + (((image * work->rows.input) + down.after) * row_step);
  for (size_t column = outputs.begin; column < outputs.end; column++) {
    const neighbours across = neighbours_of(work->mode, work->columns, column);
    const size_t left = across.before * channels, right = across.after * channels;
    float *y = work->y + (line * row_step * work->columns.scale) + (column * channels);
    if (work->mode == NEAREST) {
      memcpy(y, above + left, channels * sizeof *y);
      continue;
    }
    const float up = 1 - down.share, back = 1 - across.share;
    kernels->blend(
        &(kp_blend){{above + left, above + right, below + left, below + right},
                    {up * back, up * across.share, down.share * back, down.share * across.share},
                    channels},
        y);
  }
}

static kp_status run_pixels(void *arg, kp_range pixels, void *scratch) {
  (void)scratch;
  const job *work = arg;
  const size_t width = work->columns.input * work->columns.scale;
  for (size_t line = pixels.begin / width; line * width < pixels.end; line++) {
    resize_row(work, line, kp_part_of_line(pixels, line, width));
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_shape *shape = &call->outputs->shape;
  const resize *op = state;
  const int64_t *dims = call->inputs[0].dims;
  job work = {.mode = op->mode,
              .x = call->inputs[0].data,
              .y = call->outputs->data,
              .rows = {1, 1},
              .columns = {(size_t)dims[op->rank], op->scales[op->rank - 1]},
              .channels = (size_t)dims[op->rank + 1],
              .pixels = kp_values((kp_axes){shape->rank - 1, shape->dims})};
  if (op->rank == 2) work.rows = (scaled_axis){(size_t)dims[1], op->scales[0]};
  if (trace) {
    const bool nearest = op->mode == NEAREST;
    *trace = (kp_trace){nearest ? "resize-nearest" : "resize-linear", NULL, work.pixels,
                        nearest ? 1 : 4, work.channels};
  }
  if (!work.pixels || !work.channels) return KP_OK;
  const double values = (double)work.pixels * (double)work.channels;
  const size_t tasks = kp_task_count(call->executor, WORK_OF_VALUE * values);
  return kp_share_out(call->executor, tasks, work.pixels, 0, run_pixels, &work);
}

const kp_op_kind kp_resize_kind = {"resize", sizeof(resize), parse, plan, infer_shapes, run};
