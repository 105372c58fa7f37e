/* A decoder's attention; kpgemm/shared/ops/cached_attention.py says what it computes. */
#include <math.h>
#include <string.h>

#include "driver/narrow.h"
#include "driver/tasks.h"
#include "kernels/rowwise/rowwise.h"
#include "ops/heads.h"

enum { QUERIES, KEYS, VALUES, PARTS }; /* the outputs are in this order too */

typedef struct {
  kp_attention_form form; /* without the causal step, which depends on the request */
  kp_heads parts[PARTS];
  size_t window;     /* or 0 */
  size_t positioned; /* how many features turn by the given positions, or 0 */
  bool is_packed, is_interleaved;
  /* Positions among the inputs; 0 if absent. `past` and `tables` are each the first of two. */
  size_t past, last_keys, total, tables, positions;
} cached_attention;

static size_t add_pair(kp_op *op) {
  kp_add_input(op, KP_FLOAT32);
  kp_add_input(op, KP_FLOAT32);
  return op->input_count - 2;
}

static void add_parts(kp_op *op, cached_attention *a) {
  const size_t size = a->form.size;
  for (size_t part = 0, start = 0; part < PARTS; part++) {
    const size_t count = part == QUERIES ? a->form.heads : a->form.kv_heads;
    if (part == QUERIES || !a->is_packed) kp_add_input(op, KP_FLOAT32);
    a->parts[part] = (kp_heads){KP_BLW, op->input_count - 1, start, size, count, size};
    if (a->is_packed) start += count * size;
  }
}

static bool parse(const char **text, kp_op *op) {
  cached_attention *a = op->state;
  kp_attention_form *form = &a->form;
  float cap = 0;
  if (op->version < 4 || !kp_take_size(text, ",heads=", &form->heads) ||
      !kp_take_size(text, ",kv-heads=", &form->kv_heads) || form->heads % form->kv_heads ||
      !kp_take_size(text, ",size=", &form->size) || !kp_take_float(text, ",scale=", &form->scale) ||
      !kp_take_float(text, ",cap=", &cap) || !kp_take_number(text, ",window=", &a->window) ||
      !isfinite(form->scale) || form->scale == 0 || !isfinite(cap) || cap < 0) {
    return false;
  }
  form->value_size = form->size;
  if (cap > 0) form->steps[form->step_count++] = (kp_score_step){.kind = KP_STEP_CAP, .value = cap};
  a->is_packed = kp_take_word(text, ",packed");
  add_parts(op, a);
  if (kp_take_word(text, ",past")) a->past = add_pair(op);
  a->last_keys = op->input_count;
  kp_add_input(op, KP_SINT32);
  a->total = op->input_count;
  kp_add_input(op, KP_SINT32);
  if (kp_take_word(text, ",rotary")) a->tables = add_pair(op);
  a->is_interleaved = a->tables && kp_take_word(text, ",interleaved");
  if (a->tables && kp_take(text, ",positioned=")) {
    if (!kp_take_size(text, "", &a->positioned) || a->positioned % 2 || a->positioned > form->size)
      return false;
    a->positions = op->input_count;
    kp_add_input(op, KP_SINT64);
  }
  op->output_count = PARTS;
  return kp_take_precision(text, op->version, &form->precision) &&
         (form->precision == KP_F32 || form->precision == KP_BF16 || form->precision == KP_INT16 ||
          form->precision == KP_INT8);
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  const kp_attention_form *form = &((const cached_attention *)state)->form;
  if (inputs->rank != 3) return false;
  const int64_t batch = inputs->dims[0], size = (int64_t)form->size;
  outputs[QUERIES].shape = (kp_shape){3, {batch, inputs->dims[1], (int64_t)form->heads * size}};
  outputs[KEYS].shape = (kp_shape){4, {batch, (int64_t)form->kv_heads, KP_UNKNOWN, size}};
  outputs[VALUES].shape = outputs[KEYS].shape;
  return true;
}

static bool check_parts(const cached_attention *a, const kp_tensor *inputs, kp_error *error) {
  for (size_t part = a->is_packed ? VALUES : QUERIES; part < PARTS; part++) {
    const kp_heads *heads = &a->parts[part];
    const size_t width = heads->start + (heads->count * heads->size);
    const int64_t dims[] = {inputs->dims[0], inputs->dims[1], (int64_t)width};
    if (!kp_has_shape(&inputs[heads->input], (kp_axes){3, dims}))
      return kp_fail(error, "input %zu must have shape (batch, length, %zu)", heads->input, width);
  }
  return true;
}

/* How many positions the past cache has room for. */
static int64_t past_room(const cached_attention *a, const kp_tensor *inputs) {
  return a->past ? kp_from_end(kp_tensor_axes(&inputs[a->past]), 1) : 0;
}

static bool both_have_shape(const kp_tensor *pair, kp_axes shape) {
  return kp_has_shape(&pair[0], shape) && kp_has_shape(&pair[1], shape);
}

static bool check_tables(const kp_tensor *tables, int64_t total, size_t size, kp_error *error) {
  const bool fit = tables->rank == 2 && both_have_shape(tables, kp_tensor_axes(tables)) &&
                   tables->dims[0] >= total && tables->dims[1] > 0 &&
                   (size_t)tables->dims[1] <= size / 2;
  return fit || kp_fail(error, "the cosines and sines must have %lld rows or more, of up to %zu",
                        (long long)total, size / 2);
}

static bool check_positions(const cached_attention *a, const kp_tensor *inputs, kp_error *error) {
  if (2 * (size_t)inputs[a->tables].dims[1] != a->positioned)
    return kp_fail(error, "the cosines and sines must have rows of %zu", a->positioned / 2);
  return kp_has_shape(&inputs[a->positions], (kp_axes){2, inputs->dims}) ||
         kp_fail(error, "the positions must have shape (batch, length)");
}

/* One run. Its last two arrays are scratch. */
typedef struct {
  const cached_attention *op;
  const kp_call *call;
  size_t batch, length, room; /* `room` is the present cache's */
  bool is_first, attends;     /* `attends`: the task that extends a cache also reads it */
  kp_rotation rotation;
  float *angles;  /* for each new token, a cosine for each rotated feature, and then a sine */
  float *queries; /* rotated, and shaped like the output */
} request;

static request request_of(const cached_attention *a, const kp_call *call, kp_arena *scratch) {
  const kp_tensor *inputs = call->inputs;
  request r = {.op = a,
               .call = call,
               .batch = (size_t)inputs->dims[0],
               .length = (size_t)inputs->dims[1],
               .room = (size_t)call->outputs[KEYS].shape.dims[2],
               .is_first = *(const int32_t *)inputs[a->total].data == inputs->dims[1]};
  if (!a->tables) return r;
  const size_t rotated = 2 * (size_t)inputs[a->tables].dims[1], tokens = r.batch * r.length;
  r.rotation = (kp_rotation){a->form.size, rotated, a->is_interleaved};
  r.angles = kp_carve(scratch, tokens * 2 * rotated, sizeof(float));
  r.queries = kp_carve(scratch, tokens * a->form.heads * a->form.size, sizeof(float));
  return r;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const cached_attention *a = state;
  const kp_tensor *inputs = call->inputs, *total = &inputs[a->total];
  if (!infer_shapes(a, inputs, call->outputs)) return kp_fail(error, "input 0 must have 3 axes");
  if (!check_parts(a, inputs, error)) return false;
  kp_shape cache = call->outputs[KEYS].shape;
  cache.dims[2] = past_room(a, inputs);
  if (a->past && !both_have_shape(&inputs[a->past], kp_axes_of(&cache))) {
    return kp_fail(error, "the past keys and values must both have shape (batch, %zu, past, %zu)",
                   a->form.kv_heads, a->form.size);
  }
  if (kp_values(kp_tensor_axes(&inputs[a->last_keys])) != (size_t)inputs->dims[0])
    return kp_fail(error, "seqlens_k must have a value for each sequence");
  const bool has_total = kp_values(kp_tensor_axes(total)) == 1 && total->data;
  const int64_t longest = has_total ? *(const int32_t *)total->data : 0;
  if (longest < 1) return kp_fail(error, "total_sequence_length must be one positive number");
  const int64_t rows = a->positions ? 1 : longest;
  if (a->tables && !check_tables(&inputs[a->tables], rows, a->form.size, error)) return false;
  if (a->positions && !check_positions(a, inputs, error)) return false;
  if (longest > cache.dims[2]) cache.dims[2] = longest;
  call->outputs[KEYS].shape = call->outputs[VALUES].shape = cache;
  kp_arena needed = {0};
  request_of(a, call, &needed);
  call->scratch_bytes = needed.used;
  return true;
}

/* How many keys a sequence has with the new ones, and without its padding. */
static int64_t keys_of(const request *r, size_t sequence) {
  return (int64_t)((const int32_t *)r->call->inputs[r->op->last_keys].data)[sequence] + 1;
}

/* The position of a sequence's first new token. */
static size_t past_of(const request *r, size_t sequence) {
  return r->is_first ? 0 : (size_t)keys_of(r, sequence) - r->length;
}

static bool has_valid_length(const request *r, size_t sequence) {
  const int64_t keys = keys_of(r, sequence);
  if (keys < 1 || (size_t)keys > r->room) return false;
  if (r->is_first) return r->length <= r->room;
  return (size_t)keys >= r->length &&
         past_of(r, sequence) <= (size_t)past_room(r->op, r->call->inputs);
}

/* The tables have a value for each pair of features, and the kernel wants one for each feature.
 * False if a position lies outside them. */
static bool look_up_angles(const request *r) {
  const kp_tensor *tables = &r->call->inputs[r->op->tables];
  const int64_t *listed = r->op->positions ? r->call->inputs[r->op->positions].data : NULL;
  const size_t half = r->rotation.rotated / 2;
  const size_t step = r->rotation.interleaved ? 2 : 1, partner = r->rotation.interleaved ? 1 : half;
  float *to = r->angles;
  for (size_t token = 0; token < r->batch * r->length; token++) {
    const size_t position =
        listed ? (size_t)listed[token] : past_of(r, token / r->length) + (token % r->length);
    if (position >= (size_t)tables->dims[0]) return false;
    for (size_t table = 0; table < 2; table++, to += 2 * half) {
      const float *from = tables[table].data;
      for (size_t i = 0; i < half; i++)
        to[i * step] = to[(i * step) + partner] = from[(position * half) + i];
    }
  }
  return true;
}

static kp_head_tensor given(const request *r, size_t part) {
  const kp_heads *heads = &r->op->parts[part];
  return kp_view_heads(heads, &r->call->inputs[heads->input]);
}

/* Writes a head's new rows `stride` apart, rotated if they should be. */
static void place_rows(const request *r, size_t part, size_t sequence, size_t head, float *to,
                       size_t stride) {
  const kp_rowwise_kernels *kernels = KP_BEST(kp_this_machine(), kp_rowwise);
  const kp_head_tensor from = given(r, part);
  const size_t rotated = part == VALUES ? 0 : r->rotation.rotated;
  for (size_t row = 0; row < r->length; row++, to += stride) {
    const float *x = kp_head_row(&from, sequence, head, row);
    if (rotated) {
      const float *cosines = r->angles + (((sequence * r->length) + row) * 2 * rotated);
      kernels->rotate(&r->rotation, x, cosines, cosines + rotated, to);
    } else {
      memcpy(to, x, r->op->form.size * sizeof(float));
    }
  }
}

/* `plane` counts the key and value heads of all the sequences. */
static void extend_cache(const request *r, size_t part, size_t plane) {
  const cached_attention *a = r->op;
  const size_t size = a->form.size, sequence = plane / a->form.kv_heads;
  const size_t past = past_of(r, sequence), end = past + r->length;
  const float *old = a->past ? r->call->inputs[a->past + part - KEYS].data : NULL;
  float *present = r->call->outputs[part].data, *own = present + (plane * r->room * size);
  if (!old || old != present) {
    const size_t old_room = (size_t)past_room(a, r->call->inputs);
    if (old && past) memmove(own, old + (plane * old_room * size), past * size * sizeof(float));
    memset(own + (end * size), 0, (r->room - end) * size * sizeof(float));
  }
  place_rows(r, part, sequence, plane % a->form.kv_heads, own + (past * size), size);
}

/* For some key and value heads of one sequence, and the query heads that read them. */
static kp_status attend(const request *r, size_t sequence, kp_range kv_heads,
                        const kp_executor *executor) {
  const cached_attention *a = r->op;
  kp_attention_form form = a->form;
  const size_t size = form.size, width = form.heads * size, group = form.heads / form.kv_heads;
  const size_t past = past_of(r, sequence);
  const size_t end = kp_min((size_t)keys_of(r, sequence), past + r->length);
  /* Without a window of its own, one that hides nothing lets the driver skip the later keys. */
  const size_t window = a->window ? a->window : past + r->length;
  const size_t begin = past >= window ? past + 1 - window : 0;
  const size_t in_cache =
      ((((sequence * form.kv_heads) + kv_heads.begin) * r->room) + begin) * size;
  const size_t in_output = (sequence * r->length * width) + (kv_heads.begin * group * size);
  const kp_head_strides cached = {0, r->room * size, size, 1}, flat = {0, size, width, 1};
  form.kv_heads = kp_length(kv_heads);
  form.heads = form.kv_heads * group;
  form.steps[form.step_count++] = (kp_score_step){
      .kind = r->is_first ? KP_STEP_CAUSAL : KP_STEP_CAUSAL_END, .value = -INFINITY};
  /* Nobody uses a padding row's answer, but a comparison of whole outputs sees it. ONNX Runtime's
   * kernel for soft caps stops the window at the last key, and its other kernel slides it on. */
  const bool stops = form.steps[0].kind == KP_STEP_CAP;
  kp_attention problem = {.form = &form,
                          .batch = 1,
                          .queries = stops ? r->length : kp_min(r->length, end - past + window - 1),
                          .keys = end - begin,
                          .window = window,
                          .window_stops = stops,
                          .q = given(r, QUERIES),
                          .k = {r->call->outputs[KEYS].data + in_cache, cached},
                          .v = {r->call->outputs[VALUES].data + in_cache, cached},
                          .y = r->call->outputs->data + in_output,
                          .y_strides = flat};
  problem.q.data = kp_head_row(&problem.q, sequence, kv_heads.begin * group, 0);
  if (r->queries) problem.q = (kp_head_tensor){r->queries + in_output, flat};
  /* These rows are padding, whose windows hold only padding. */
  for (size_t row = problem.queries; row < r->length; row++)
    memset(problem.y + (row * width), 0, form.heads * size * sizeof(float));
  return kp_attend(&problem, executor);
}

static kp_status run_planes(void *arg, kp_range planes, void *scratch) {
  (void)scratch;
  const request *r = arg;
  const kp_attention_form *form = &r->op->form;
  const size_t width = form->heads * form->size, group = form->heads / form->kv_heads;
  kp_status status = KP_OK;
  for (size_t plane = planes.begin; plane < planes.end && status == KP_OK; plane++) {
    const size_t sequence = plane / form->kv_heads, shared = plane % form->kv_heads;
    extend_cache(r, KEYS, plane);
    extend_cache(r, VALUES, plane);
    for (size_t head = shared * group; r->queries && head < (shared + 1) * group; head++) {
      float *to = r->queries + (sequence * r->length * width) + (head * form->size);
      place_rows(r, QUERIES, sequence, head, to, width);
    }
    if (r->attends) status = attend(r, sequence, (kp_range){shared, shared + 1}, NULL);
  }
  return status;
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const cached_attention *a = state;
  const kp_attention_form *form = &a->form;
  request r = request_of(a, call, &(kp_arena){call->scratch, 0});
  size_t keys = 0;
  for (size_t sequence = 0; sequence < r.batch; sequence++) {
    if (!has_valid_length(&r, sequence)) return KP_BAD_LENGTH;
    keys = kp_max(keys, (size_t)keys_of(&r, sequence));
  }
  if (trace) {
    const kp_narrow_method *method = kp_choose_narrow(form->precision, r.length);
    *trace = (kp_trace){
        kp_attends_singly(form->precision, r.length) ? "attention-single" : "attention",
        method ? method->arithmetic : NULL, r.batch * form->heads * r.length, form->size, keys};
  }
  if (!r.batch) return KP_OK;
  if (r.angles && !look_up_angles(&r)) return KP_BAD_LENGTH;
  const size_t planes = r.batch * form->kv_heads;
  const size_t rows = r.length == 1 ? keys : r.length;
  const size_t tasks =
      kp_task_count(call->executor, (double)(r.batch * form->heads * form->size) * (double)rows);
  /* One token reads a head's cache straight after it is copied, unless half the threads would
   * then be idle. */
  r.attends = r.length == 1 && 2 * planes > tasks;
  kp_status status = kp_share_out(call->executor, tasks, planes, 0, run_planes, &r);
  for (size_t i = 0; r.length && !r.attends && i < r.batch && status == KP_OK; i++)
    status = attend(&r, i, (kp_range){0, form->kv_heads}, call->executor);
  return status;
}

const kp_op_kind kp_cached_attention_kind = {
    "cached-attention", sizeof(cached_attention), parse, plan, infer_shapes, run};
