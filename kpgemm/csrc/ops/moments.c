/* The mean and the variance of each group of an image's channels; kpgemm/shared/ops/moments.py
 * describes the tag. */
#include "driver/tasks.h"
#include "kernels/pool/pool.h"
#include "ops/heads.h"

/* An image is summed in parts that follow from its size alone, so threads change no bit. */
enum { MOST_PARTS = 64, LEAST_PART_VALUES = 1 << 15, LEAST_PART_PIXELS = 64 };

/* A value takes about as long as this many vector multiply-adds. */
static const double VALUE_WORK = 1;

typedef struct {
  size_t channels, groups;
} moments;

static bool parse(const char **text, kp_op *op) {
  moments *m = op->state;
  kp_add_input(op, KP_FLOAT32);
  return op->version >= 4 && kp_take_size(text, ",channels=", &m->channels) &&
         kp_take_size(text, ",groups=", &m->groups) && m->channels % m->groups == 0;
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  if (inputs->rank != 3 && inputs->rank != 4) return false;
  outputs->shape = (kp_shape){inputs->rank, {inputs->dims[0], 1, 1}};
  outputs->shape.dims[inputs->rank - 1] = 2 * (int64_t)((const moments *)state)->channels;
  return true;
}

typedef struct {
  const float *x;
  float *partial; /* for each image and part: the means, and then the sums of squares about them */
  size_t images, pixels, channels, parts;
} job;

static job job_of(const kp_call *call) {
  const kp_tensor *x = call->inputs;
  job work = {.x = x->data,
              .images = (size_t)x->dims[0],
              .pixels = kp_values((kp_axes){x->rank - 2, x->dims + 1}),
              .channels = (size_t)x->dims[x->rank - 1]};
  const size_t least = kp_max(LEAST_PART_VALUES / work.channels, LEAST_PART_PIXELS);
  work.parts = kp_min(kp_ceil_div(work.pixels, least), MOST_PARTS);
  return work;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const moments *m = state;
  if (!infer_shapes(m, call->inputs, call->outputs) ||
      (size_t)kp_from_end(kp_tensor_axes(call->inputs), 0) != m->channels) {
    return kp_fail(error, "x must be an image whose channels are %zu", m->channels);
  }
  const job work = job_of(call);
  call->row_axes = 1;
  call->scratch_bytes = work.images * work.parts * 2 * work.channels * sizeof(float);
  return true;
}

static kp_status run_parts(void *arg, kp_range parts, void *scratch) {
  (void)scratch;
  const job *work = arg;
  for (size_t i = parts.begin; i < parts.end; i++) {
    const kp_range pixels = kp_share_of(work->pixels, work->parts, i % work->parts);
    const size_t first = (i / work->parts * work->pixels) + pixels.begin;
    kp_best_pool_kernels()->spread(work->x + (first * work->channels), kp_length(pixels),
                                   work->channels, work->partial + (i * 2 * work->channels));
  }
  return KP_OK;
}

/* Joins the parts of `width` channels of one image. `partial` and `y` stand at the first. */
static void finish_group(const job *work, const float *partial, size_t width, float *y) {
  const size_t channels = work->channels;
  const double count = (double)kp_max(work->pixels * width, 1);
  double pixels[MOST_PARTS], total = 0, squares = 0;
  for (size_t part = 0; part < work->parts; part++) {
    pixels[part] = (double)kp_length(kp_share_of(work->pixels, work->parts, part));
    for (size_t i = 0; i < width; i++) total += pixels[part] * partial[(2 * part * channels) + i];
  }
  const double mean = total / count;
  for (size_t part = 0; part < work->parts; part++, partial += 2 * channels) {
    for (size_t i = 0; i < width; i++) {
      squares += partial[channels + i] + (pixels[part] * (partial[i] - mean) * (partial[i] - mean));
    }
  }
  for (size_t i = 0; i < width; i++) {
    y[i] = (float)mean;
    y[channels + i] = (float)(squares / count);
  }
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const moments *m = state;
  job work = job_of(call);
  work.partial = call->scratch;
  const size_t channels = m->channels, width = channels / m->groups;
  if (trace) *trace = (kp_trace){"moments", NULL, work.images, work.pixels, channels};
  if (!work.images || !work.pixels) {
    for (size_t i = 0; i < work.images * 2 * channels; i++) call->outputs->data[i] = 0;
    return KP_OK;
  }
  const double values = (double)kp_values(kp_tensor_axes(call->inputs));
  const kp_status status =
      kp_share_out(call->executor, kp_task_count(call->executor, values * VALUE_WORK),
                   work.images * work.parts, 0, run_parts, &work);
  for (size_t image = 0; status == KP_OK && image < work.images; image++) {
    for (size_t first = 0; first < channels; first += width) {
      finish_group(&work, work.partial + (image * work.parts * 2 * channels) + first, width,
                   call->outputs->data + (image * 2 * channels) + first);
    }
  }
  return status;
}

const kp_op_kind kp_moments_kind = {"moments", sizeof(moments), parse, plan, infer_shapes, run};
