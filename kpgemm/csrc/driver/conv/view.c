#include "driver/conv/view.h"

#include <string.h>

#include "kernels/basic/basic.h"

kp_axis_runs kp_runs_of(const kp_axis *axis) {
  kp_axis staged = *axis;
  staged.input = kp_patch_length(axis, axis->output);
  staged.first = 0;
  if (staged.input == ((axis->output - 1) * axis->stride) + kp_extent(axis)) {
    return (kp_axis_runs){1, staged.input, 1, staged};
  }
  staged.stride = 1;
  staged.dilation = axis->output;
  return (kp_axis_runs){axis->size, axis->output, axis->stride, staged};
}

/* How the pixels of a row are copied. Staged channel i is channel (phase + i) / repeats. */
typedef struct {
  size_t channels, repeats, phase;
  size_t width; /* the channels of the whole patch */
  kp_steps from, to;
} copy_plan;

static void copy_pixels(const copy_plan *plan, const float *from, size_t count, float *to) {
  const size_t channels = plan->channels, step = plan->from.column;
  const bool plain = plan->repeats == 1, to_last = plan->to.channel == 1;
  if (plain && to_last && plan->from.channel == 1) {
    const size_t joined = step == channels && plan->width == channels ? count : 1;
    for (size_t i = 0; i < count; i += joined) {
      memcpy(to + (i * plan->width), from + (i * step), joined * channels * sizeof *to);
    }
  } else if (plain && step == 1 && to_last) {
    kp_basic()->transpose(from, plan->from.channel, channels, count, to, plan->width, NULL);
  } else if (plain && step == 1) {
    for (size_t c = 0; c < channels; c++) {
      memcpy(to + (c * plan->to.channel), from + (c * plan->from.channel), count * sizeof *to);
    }
  } else {
    for (size_t c = 0; c < channels; c++, to += plan->to.channel) {
      const float *channel = from + (kp_div(plan->phase + c, plan->repeats) * plan->from.channel);
      for (size_t i = 0; i < count; i++) to[i * plan->to.column] = channel[i * step];
    }
  }
}

static void zero_pixels(const copy_plan *plan, size_t count, float *to) {
  const bool is_planar = plan->to.channel != 1, is_narrow = plan->channels < plan->width;
  const size_t pieces = is_planar ? plan->channels : is_narrow ? count : 1;
  const size_t length = is_planar ? count : is_narrow ? plan->channels : count * plan->width;
  for (size_t i = 0; count && i < pieces; i++) {
    memset(to + (i * (is_planar ? plan->to.channel : plan->width)), 0, length * sizeof *to);
  }
}

static void stage_row(const copy_plan *plan, const kp_axis *axis, const kp_axis_runs *columns,
                      const float *from, float *to) {
  for (size_t run = 0; run < columns->runs; run++, to += columns->length * plan->to.column) {
    const ptrdiff_t start = kp_run_start(axis, run);
    const kp_range inside = kp_steps_inside(start, columns->step, columns->length, axis->input);
    zero_pixels(plan, inside.begin, to);
    if (inside.begin < inside.end) {
      const size_t first = (size_t)start + (inside.begin * columns->step);
      copy_pixels(plan, from + (first * (plan->from.column / columns->step)), kp_length(inside),
                  to + (inside.begin * plan->to.column));
    }
    zero_pixels(plan, columns->length - inside.end, to + (inside.end * plan->to.column));
  }
}

static kp_view stage(const kp_view *view, copy_plan plan, bool channels_first, float *patch) {
  const kp_axis_runs rows = kp_runs_of(&view->rows), columns = kp_runs_of(&view->columns);
  /* One pixel is the same in both orders, and a step of 1 between channels has to mean last. */
  channels_first &= rows.staged.input * columns.staged.input > 1;
  plan.to = kp_dense_steps(rows.staged.input, columns.staged.input, plan.width, channels_first);
  plan.from = view->steps;
  plan.from.column *= columns.step;
  for (size_t image = 0; image < view->images; image++) {
    float *to = patch + (image * plan.to.image);
    for (size_t run = 0; run < rows.runs; run++) {
      for (size_t i = 0; i < rows.length; i++, to += plan.to.row) {
        const size_t row = (size_t)kp_run_start(&view->rows, run) + (i * rows.step);
        if (row < view->rows.input) {
          stage_row(&plan, &view->columns, &columns,
                    view->x + (image * plan.from.image) + (row * plan.from.row), to);
        } else {
          zero_pixels(&plan, columns.staged.input, to);
        }
      }
    }
  }
  return (kp_view){patch, plan.to, view->images, plan.channels, rows.staged, columns.staged};
}

kp_view kp_stage(const kp_view *view, bool channels_first, float *patch) {
  const copy_plan plan = {.channels = view->channels, .repeats = 1, .width = view->channels};
  return stage(view, plan, channels_first, patch);
}

kp_view kp_stage_among(const kp_view *view, size_t width, float *patch) {
  return stage(view, (copy_plan){.channels = view->channels, .repeats = 1, .width = width}, false,
               patch);
}

kp_view kp_stage_repeated(const kp_view *view, kp_range filters, size_t repeats, float *patch) {
  const copy_plan plan = {.channels = kp_length(filters),
                          .repeats = repeats,
                          .phase = filters.begin % repeats,
                          .width = kp_length(filters)};
  return stage(view, plan, false, patch);
}
