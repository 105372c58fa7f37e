/* Resizes a channels-last image: by whole factors ("resize"), or to any size ("resample").
 * kpgemm/shared/ops/resize.py describes the tags. */
#include <math.h>
#include <string.h>

#include "driver/tasks.h"
#include "kernels/pool/pool.h"
#include "ops/window.h"

/* Writing a value takes about as long as this many vector multiply-adds. */
#define WORK_OF_VALUE 1

/* The output columns whose sources are worked out at once, for all rows. */
enum { STRIP = 256 };

/* Where an output lies among the inputs. The names are ONNX's. */
typedef enum { ASYMMETRIC, HALF_PIXEL, ALIGN_CORNERS, PYTORCH, TENSORFLOW, MAPPINGS } mapping;

/* Which input it then takes. LINEAR blends the two around it. */
typedef enum { LINEAR, FLOOR, CEIL, PREFER_FLOOR, PREFER_CEIL, BY_DIRECTION, ROUNDINGS } rounding;

typedef struct {
  mapping mapping;
  rounding rounding;
  size_t rank;
  size_t factors[KP_MOST_IMAGE_AXES]; /* zeros where the second input gives the size */
  bool has_scales;
} resize;

static bool parse_resize(const char **text, kp_op *op) {
  static const char *const modes[] = {"nearest", "linear", "linear-corners"};
  resize *self = op->state;
  size_t mode = 0;
  kp_add_input(op, KP_FLOAT32);
  if (!kp_take(text, ",mode=") || !kp_take_name(text, modes, 3, &mode)) return false;
  self->mapping = (mapping)mode;
  self->rounding = mode ? LINEAR : FLOOR;
  self->rank = kp_take_sizes(text, ",scales=", 1, KP_MOST_IMAGE_AXES, self->factors);
  return self->rank > 0;
}

static bool parse_resample(const char **text, kp_op *op) {
  static const char *const mappings[MAPPINGS] = {"asymmetric", "half_pixel", "align_corners",
                                                 "pytorch_half_pixel", "tf_half_pixel_for_nn"};
  static const char *const modes[ROUNDINGS] = {
      "linear", "floor", "ceil", "round_prefer_floor", "round_prefer_ceil", "by_direction"};
  resize *self = op->state;
  size_t mode = 0, way = 0;
  if (op->version < 4 || !kp_take_number(text, ",axes=", &self->rank) || !kp_take(text, ",mode=") ||
      !kp_take_name(text, modes, ROUNDINGS, &mode) || !kp_take(text, ",mapping=") ||
      !kp_take_name(text, mappings, MAPPINGS, &way)) {
    return false;
  }
  self->rounding = (rounding)mode;
  self->mapping = (mapping)way;
  self->has_scales = kp_take_word(text, ",scaled");
  for (int i = 0; i < 2 + self->has_scales; i++) kp_add_input(op, KP_FLOAT32);
  return self->rank >= 1 && self->rank <= KP_MOST_IMAGE_AXES;
}

/* A size that overflows becomes unknown. */
static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const resize *op = state;
  kp_shape *output = &outputs->shape;
  if (inputs->rank != op->rank + 2) return false;
  output->rank = inputs->rank;
  memcpy(output->dims, inputs->dims, inputs->rank * sizeof *inputs->dims);
  for (size_t i = 0; i < op->rank; i++) {
    int64_t *size = &output->dims[1 + i];
    if (!op->factors[0]) {
      *size = inputs[1].rank == inputs->rank ? inputs[1].dims[2 + i] : KP_UNKNOWN;
    } else if (*size < 0 || __builtin_mul_overflow(*size, op->factors[i], size)) {
      *size = KP_UNKNOWN;
    }
  }
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const resize *op = state;
  const kp_tensor *x = call->inputs;
  call->row_axes = 1;
  if (!infer_shapes(op, x, call->outputs)) {
    return kp_fail(error, "the resize cannot take %zu axes", x->rank);
  }
  if (op->factors[0]) return true;
  if (x[1].rank != x->rank || (op->has_scales && !kp_is_vector(&x[2], x->rank))) {
    return kp_fail(error, "the resize needs sizes and scales for its axes, which are %zu", x->rank);
  }
  for (size_t axis = 1; axis <= op->rank; axis++) {
    if (!x->dims[axis] && call->outputs->shape.dims[axis]) {
      return kp_fail(error, "an empty image cannot be enlarged");
    }
  }
  return true;
}

typedef struct {
  size_t input, output;
  float scale;
} scaled_axis;

/* In float32 and in ONNX Runtime's order of operations, since the last bit can choose the pixel. */
static float position(mapping way, scaled_axis axis, float output) {
  const float outputs = (float)axis.output;
  if (axis.scale == 1) return output;
  if (way == ASYMMETRIC) return output / axis.scale;
  if (way == TENSORFLOW) return (output + 0.5F) / axis.scale;
  if (way != HALF_PIXEL && axis.output == 1) return 0;
  if (way == ALIGN_CORNERS) return output * ((float)axis.input - 1) / (outputs - 1);
  return ((output + 0.5F) / axis.scale) - 0.5F;
}

static double whole_factor_position(mapping way, scaled_axis axis, size_t output) {
  const size_t factor = kp_div(axis.output, axis.input);
  if (way == ASYMMETRIC) return (double)kp_div(output, factor);
  if (way == HALF_PIXEL) return (((double)output + 0.5) / (double)factor) - 0.5;
  return (double)output * (double)(axis.input - 1) / (double)kp_max(axis.output - 1, 1);
}

static bool rounds_up(rounding rule, float share, float scale) {
  const bool is_tie = fabsf(share - 0.5F) <= 1e-6F;
  if (rule == PREFER_FLOOR || rule == PREFER_CEIL)
    return is_tie ? rule == PREFER_CEIL : share > 0.5F;
  return share > 0 && (rule == CEIL || (rule == BY_DIRECTION && scale < 1));
}

static kp_neighbours neighbours_of(const resize *op, scaled_axis axis, size_t output) {
  const size_t last = axis.input - 1;
  double at = op->factors[0] ? whole_factor_position(op->mapping, axis, output)
                             : position(op->mapping, axis, (float)output);
  at = at > 0 ? at : 0; /* also for a NaN, which damaged scales can give */
  const size_t before = at < (double)last ? (size_t)at : last, after = kp_min(before + 1, last);
  const float share = before < last ? (float)(at - (double)before) : 0;
  if (op->rounding == LINEAR) return (kp_neighbours){before, after, share};
  return (kp_neighbours){.before = rounds_up(op->rounding, share, axis.scale) ? after : before};
}

typedef struct {
  const resize *op;
  const float *x;
  float *y;
  scaled_axis rows, columns;
  size_t channels, lines;
} job;

/* A unit is one line of one strip. */
static kp_status run_strips(void *arg, kp_range units, void *scratch) {
  (void)scratch;
  const job *work = arg;
  const kp_pool_kernels *kernels = kp_best_pool_kernels();
  const size_t row_step = work->columns.input * work->channels;
  kp_neighbours across[STRIP];
  for (size_t strip = units.begin / work->lines; strip * work->lines < units.end; strip++) {
    const size_t first = strip * STRIP, count = kp_min(STRIP, work->columns.output - first);
    for (size_t i = 0; i < count; i++)
      across[i] = neighbours_of(work->op, work->columns, first + i);
    const kp_range lines = kp_part_of_line(units, strip, work->lines);
    for (size_t line = lines.begin; line < lines.end; line++) {
      const size_t image = kp_div(line, work->rows.output);
      const kp_neighbours down =
          neighbours_of(work->op, work->rows, line - (image * work->rows.output));
      const float *x = work->x + (image * work->rows.input * row_step);
      const kp_resized_row row = {x + (down.before * row_step),
                                  x + (down.after * row_step),
                                  down.share,
                                  across,
                                  count,
                                  work->channels};
      float *y = work->y + (((line * work->columns.output) + first) * work->channels);
      (work->op->rounding == LINEAR ? kernels->blend : kernels->pick)(&row, y);
    }
  }
  return KP_OK;
}

static scaled_axis axis_of(const resize *op, const kp_call *call, size_t axis) {
  const size_t input = (size_t)call->inputs->dims[axis];
  const size_t output = (size_t)call->outputs->shape.dims[axis];
  const float *scales = op->has_scales ? call->inputs[2].data : NULL;
  return (scaled_axis){input, output, scales ? scales[axis + 1] : (float)output / (float)input};
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const resize *op = state;
  job work = {.op = op,
              .x = call->inputs->data,
              .y = call->outputs->data,
              .rows = op->rank == 2 ? axis_of(op, call, 1) : (scaled_axis){1, 1, 1},
              .columns = axis_of(op, call, op->rank),
              .channels = (size_t)call->inputs->dims[op->rank + 1]};
  work.lines = (size_t)call->inputs->dims[0] * work.rows.output;
  const size_t pixels = work.lines * work.columns.output, values = pixels * work.channels;
  if (trace) {
    const bool is_linear = op->rounding == LINEAR;
    *trace = (kp_trace){is_linear ? "resize-linear" : "resize-nearest", NULL, pixels,
                        is_linear ? 4 : 1, work.channels};
  }
  if (!values) return KP_OK;
  /* The host copies an image that keeps its size, whatever the scales. */
  if (work.rows.input == work.rows.output && work.columns.input == work.columns.output) {
    memcpy(work.y, work.x, values * sizeof(float));
    return KP_OK;
  }
  const size_t tasks = kp_task_count(call->executor, WORK_OF_VALUE * (double)values);
  const size_t units = kp_ceil_div(work.columns.output, STRIP) * work.lines;
  return kp_share_out(call->executor, tasks, units, 0, run_strips, &work);
}

const kp_op_kind kp_resize_kind = {"resize", sizeof(resize), parse_resize, plan, infer_shapes, run};
const kp_op_kind kp_resample_kind = {"resample", sizeof(resize), parse_resample,
                                     plan,       infer_shapes,   run};
