/* Rotary positions; kpgemm/shared/ops/rotary.py says what they compute. */
#include "driver/tasks.h"
#include "kernels/rowwise/rowwise.h"
#include "ops/heads.h"

/* A value takes about as long as this many vector multiply-adds. */
static const double VALUE_WORK = 1.25;

enum { X, COSINES, SINES, INPUTS };

typedef struct {
  kp_rotation form;
  kp_heads x;
} rotary;

static bool parse(const char **text, kp_op *op) {
  rotary *r = op->state;
  size_t heads = 0;
  for (size_t i = 0; i < INPUTS; i++) kp_add_input(op, KP_FLOAT32);
  if (!kp_take_size(text, ",heads=", &heads) || !kp_take_size(text, ",size=", &r->form.size) ||
      !kp_take_size(text, ",rotated=", &r->form.rotated) ||
      !kp_take_heads(text, ",x=", heads, r->form.size, &r->x)) {
    return false;
  }
  r->form.interleaved = kp_take_word(text, ",interleaved");
  return r->x.input == X && r->form.rotated % 2 == 0 && r->form.rotated <= r->form.size;
}

static kp_shape shape_of(const rotary *r, kp_axes x, size_t features) {
  return (kp_shape){4,
                    {kp_heads_batch(&r->x, x), (int64_t)r->x.count, kp_heads_length(&r->x, x),
                     (int64_t)features}};
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const rotary *r = state;
  const kp_axes x = kp_tensor_axes(&call->inputs[X]);
  if (!kp_check_heads(&r->x, x, "x", error)) return false;
  const kp_shape turned = shape_of(r, x, r->form.rotated);
  for (size_t i = COSINES; i <= SINES; i++) {
    const kp_axes table = kp_tensor_axes(&call->inputs[i]);
    if (kp_from_end(table, 0) != turned.dims[3] || !kp_broadcasts_to_heads(table, turned.dims)) {
      return kp_fail(error, "the cosines or sines do not broadcast to the rotated features");
    }
  }
  call->outputs->shape = shape_of(r, x, r->form.size);
  return true;
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const rotary *r = state;
  outputs->shape = shape_of(r, kp_tensor_axes(&inputs[X]), r->form.size);
  return true;
}

typedef struct {
  const rotary *rotary;
  kp_head_tensor inputs[INPUTS];
  float *y;
  size_t length;
} rotary_work;

/* The rows of all heads and sequences are numbered as they lie in y. */
static kp_status run_rows(void *arg, kp_range rows, void *scratch) {
  (void)scratch;
  const rotary_work *work = arg;
  const rotary *r = work->rotary;
  const kp_rowwise_kernels *kernels = KP_BEST(kp_this_machine(), kp_rowwise);
  for (size_t plane = rows.begin / work->length, at = rows.begin; at < rows.end; plane++) {
    const size_t batch = plane / r->x.count, head = plane % r->x.count;
    for (size_t row = at % work->length; row < work->length && at < rows.end; row++, at++) {
      kernels->rotate(&r->form, kp_head_row(&work->inputs[X], batch, head, row),
                      kp_head_row(&work->inputs[COSINES], batch, head, row),
                      kp_head_row(&work->inputs[SINES], batch, head, row),
                      work->y + (at * r->form.size));
    }
  }
  return KP_OK;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const kp_shape *shape = &call->outputs->shape;
  const rotary *r = state;
  const size_t values = kp_values(kp_axes_of(shape));
  if (trace) *trace = (kp_trace){"rotary", NULL, values / r->form.size, 1, r->form.size};
  if (values == 0) return KP_OK;
  rotary_work work = {
      .rotary = r,
      .inputs = {kp_view_heads(&r->x, &call->inputs[X]), kp_view_broadcast(&call->inputs[COSINES]),
                 kp_view_broadcast(&call->inputs[SINES])},
      .y = call->outputs->data,
      .length = (size_t)shape->dims[2]};
  const size_t tasks = kp_task_count(call->executor, (double)values * VALUE_WORK);
  return kp_share_out(call->executor, tasks, values / r->form.size, 0, run_rows, &work);
}

const kp_op_kind kp_rotary_kind = {"rotary", sizeof(rotary), parse, plan, infer_shapes, run};
