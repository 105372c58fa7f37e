/* Seeded random attentions against the plain formula, at and around every tile's edge. */
#include <float.h>

#include "driver/narrow.h"
#include "driver/scores.h"
#include "formats/format.h"
#include "op_support.h"
#include "ops/heads.h"

enum { MOST_KEYS = 200 };
static const char *const ORDERS[] = {"blw", "lbw", "bhld"};

typedef struct {
  kp_heads heads;
  size_t batch, length, width;
  float *data;
} operand;

typedef struct {
  op_case op;
  kp_attention_form form;
  size_t batch, queries, keys;
  operand q, k, v, y;
  size_t step_inputs[KP_MAX_STEPS];
  double tolerance;
  bool is_spoiled;
} attention_case;

static float *element(const operand *o, size_t batch, size_t head, size_t row, size_t feature) {
  const size_t column = o->heads.start + (head * o->heads.step) + feature;
  batch %= o->batch;
  if (o->heads.order == KP_BLW) return o->data + (((batch * o->length) + row) * o->width) + column;
  if (o->heads.order == KP_LBW) return o->data + (((row * o->batch) + batch) * o->width) + column;
  return o->data + (((((batch * o->heads.count) + head) * o->length) + row) * o->width) + feature;
}

static operand add_operand(attention_case *c, const char *name, size_t batch, size_t length,
                           size_t count, size_t size) {
  operand o = {
      {(kp_order)random_below(3), c->op.count, 0, size, count, size}, batch, length, size, 0};
  SPELL(&c->op, ",%s=%s:%zu", name, ORDERS[o.heads.order], o.heads.input);
  kp_shape shape = {4, {(int64_t)batch, (int64_t)count, (int64_t)length, (int64_t)size}};
  if (o.heads.order != KP_BHLD) {
    o.heads.start = random_below(2) * 5;
    o.heads.step += random_below(2) * 3;
    o.width = o.heads.start + ((count - 1) * o.heads.step) + size;
    SPELL(&c->op, ":%zu:%zu", o.heads.start, o.heads.step);
    shape = (kp_shape){3, {(int64_t)length, (int64_t)length, (int64_t)o.width}};
    shape.dims[o.heads.order == KP_LBW] = (int64_t)batch;
  }
  o.data = add_input(&c->op, KP_FLOAT32, shape);
  return o;
}

static float any_fill(void) {
  static const float fills[] = {-INFINITY, -FLT_MAX, -1e9F, -1e4F, -128, -3, 0};
  return ANY_OF(fills);
}

/* Padding at either end, a band, a scatter, everything or nothing. */
static bool is_hidden(size_t pattern, size_t edge, size_t query, size_t key) {
  const bool choices[] = {key >= edge,
                          key<edge, key> query || key + edge < query,
                          random_below(2),
                          query % 5 == 0 || key >= edge,
                          true,
                          false};
  return choices[pattern];
}

static void add_step_input(attention_case *c, kp_step_kind kind) {
  const size_t sizes[] = {c->batch, c->form.heads, c->queries, c->keys};
  kp_shape shape = {random_below(3) ? 4 : random_below(3) + 1, {0}};
  for (size_t i = 0; i < shape.rank; i++) {
    const size_t axis = 4 - shape.rank + i;
    shape.dims[i] = random_below(axis == 3 ? 8 : 2) ? (int64_t)sizes[axis % 4] : 1;
  }
  void *data = add_input(&c->op, kind == KP_STEP_BIAS ? KP_FLOAT32 : KP_BOOL, shape);
  const kp_axes axes = kp_axes_of(&shape);
  const size_t keys = (size_t)kp_from_end(axes, 0), queries = (size_t)kp_from_end(axes, 1);
  const float fill = any_fill(), weight = (float)random_below(2);
  size_t pattern = 0, edge = 0;
  for (size_t i = 0; i < kp_values(axes); i++) {
    if (i % (queries * keys) == 0) pattern = random_below(7), edge = random_below(keys + 1);
    const bool hidden = is_hidden(pattern, edge, i / keys % queries, i % keys);
    if (kind == KP_STEP_BIAS) {
      ((float *)data)[i] = hidden ? fill : ((float *)data)[i] * weight;
    } else {
      ((uint8_t *)data)[i] = hidden == (kind == KP_STEP_DROP);
    }
  }
}

static void add_step(attention_case *c) {
  static const char *const names[] = {"bias",  "keep",  "drop", "causal", "causal-end",
                                      "times", "floor", "cap",  "ceiling"};
  static const float factors[] = {0.5F, 2, -1};
  kp_score_step step = {.kind = random_below(4) ? (kp_step_kind)random_below(KP_STEP_KINDS)
                                                : KP_STEP_BIAS};
  SPELL(&c->op, "%s%s", c->form.step_count ? "+" : ",steps=", names[step.kind]);
  step.value =
      step.kind == KP_STEP_TIMES || step.kind == KP_STEP_CAP ? ANY_OF(factors) : any_fill();
  if (step.kind == KP_STEP_CEILING) step.value = ANY_OF(factors);
  if (step.kind != KP_STEP_BIAS) SPELL(&c->op, ":%08x", bits_of(step.value));
  if (step.kind != KP_STEP_BIAS && step.kind <= KP_STEP_CAUSAL_END) {
    step.adds = random_below(2);
    step.zeroes = !random_below(4);
    SPELL(&c->op, "%s%s", step.adds ? ":adds" : "", step.zeroes ? ":zeroes" : "");
  }
  if (kp_is_causal(step.kind) && random_below(2)) {
    step.opposite = random_below(2);
    step.shift = (int64_t)random_below(160) - 100;
    SPELL(&c->op, "%s:shift=%lld", step.opposite ? ":opposite" : "", (long long)step.shift);
  }
  /* Only tanh is inexact, and adding -1e4 afterwards can round its last bit up to 1e-3. */
  if (step.kind == KP_STEP_CAP) c->tolerance = 4e-3;
  c->step_inputs[c->form.step_count] = c->op.count;
  c->form.steps[c->form.step_count++] = step;
  if (step.kind <= KP_STEP_DROP) add_step_input(c, step.kind);
}

static void spoil_a_value(const op_case *op, bool may_be_finite) {
  static const float odd[] = {NAN, INFINITY, -INFINITY, 4096};
  const size_t input = random_below(op->count);
  const size_t values = kp_values(kp_tensor_axes(&op->inputs[input]));
  if (values && op->inputs[input].dtype == KP_FLOAT32) {
    ((float *)op->buffers[input].data)[random_below(values)] = odd[random_below(3 + may_be_finite)];
  }
}

static void make_case(attention_case *c, kp_precision precision) {
  static const size_t queries[] = {0, 1, 1, 2, 4, 5, 8, 9, 15, 16, 17, 31, 32, 33, 48, 49, 65, 130};
  static const size_t keys[] = {0, 1, 3, 8, 14, 16, 17, 63, 64, 65, 128, 129, 140, MOST_KEYS};
  static const size_t sizes[] = {1, 2, 3, 4, 7, 8, 12, 14, 16, 17, 32, 33, 64, 99};
  static const char *const softmaxes[] = {"plain", "nan-to-zero", "empty-to-zero"};
  *c = (attention_case){.batch = 1 + random_below(2), .tolerance = 3e-6};
  c->queries = ANY_OF(queries);
  c->keys = ANY_OF(keys);
  kp_attention_form *form = &c->form;
  form->kv_heads = 1 + random_below(2);
  form->heads = form->kv_heads * (1 + random_below(2));
  form->size = ANY_OF(sizes);
  form->value_size = ANY_OF(sizes);
  form->scale = random_below(4) ? 0.25F : -2;
  form->softmax = (kp_softmax)random_below(KP_SOFTMAXES);
  form->precision = precision;
  /* Smaller scores have less rounding error, and so let the check be tight. */
  if (precision != KP_F32) form->scale /= 8;
  SPELL(&c->op, "v4,op=attention,heads=%zu,kv-heads=%zu,size=%zu,value-size=%zu", form->heads,
        form->kv_heads, form->size, form->value_size);
  c->q = add_operand(c, "q", random_below(4) ? c->batch : 1, c->queries, form->heads, form->size);
  c->k = add_operand(c, "k", c->batch, c->keys, form->kv_heads, form->size);
  c->v = add_operand(c, "v", random_below(4) ? c->batch : 1, c->keys, form->kv_heads,
                     form->value_size);
  const kp_order out = (kp_order)random_below(3);
  c->y = (operand){{out, 0, 0, form->value_size, form->heads, form->value_size},
                   c->batch,
                   c->queries,
                   form->value_size * (out == KP_BHLD ? 1 : form->heads),
                   NULL};
  SPELL(&c->op, ",out=%s,scale=%08x", ORDERS[out], bits_of(form->scale));
  for (size_t steps = random_below(8) ? random_below(3) : KP_MAX_STEPS; steps--;) add_step(c);
  SPELL(&c->op, ",softmax=%s", softmaxes[form->softmax]);
  if (precision != KP_F32) SPELL(&c->op, ",precision=%s", kp_precisions[precision].name);
  c->is_spoiled = !random_below(3);
  /* Adding -1e9 rounds a large score to a multiple of 64, so any error can tip it to the next. */
  if (c->is_spoiled) spoil_a_value(&c->op, precision == KP_F32 || form->step_count == 0);
}

/* `at` is (batch, head, query, key). */
static float after_step(const attention_case *c, size_t index, const size_t *at, float score,
                        bool *zeroed) {
  const kp_score_step step = c->form.steps[index];
  const int64_t cached = step.kind == KP_STEP_CAUSAL_END ? (int64_t)(c->keys - c->queries) : 0;
  bool hidden = ((int64_t)at[3] > (int64_t)at[2] + cached + step.shift) != step.opposite;
  if (step.kind == KP_STEP_TIMES) return score * step.value;
  if (step.kind == KP_STEP_FLOOR) return score < step.value ? step.value : score;
  if (step.kind == KP_STEP_CEILING) return score > step.value ? step.value : score;
  if (step.kind == KP_STEP_CAP) return step.value * tanhf(score / step.value);
  if (step.kind <= KP_STEP_DROP) {
    const kp_tensor *input = &c->op.inputs[c->step_inputs[index]];
    size_t position = 0;
    for (size_t axis = 0; axis < 4; axis++) {
      const size_t size = (size_t)kp_from_end(kp_tensor_axes(input), 3 - axis);
      position = (position * size) + (size == 1 ? 0 : at[axis]);
    }
    if (step.kind == KP_STEP_BIAS) return score + ((const float *)input->data)[position];
    hidden = ((const uint8_t *)input->data)[position] == (step.kind == KP_STEP_DROP);
  }
  *zeroed |= hidden && step.zeroes;
  if (!hidden) return score;
  return step.adds ? score + step.value : step.value;
}

/* A lossy precision's error is a share of each value's largest feature. */
static double rounding_error(const attention_case *c, size_t batch, size_t head,
                             const double *weights) {
  const kp_precision precision = c->form.precision;
  if (precision == KP_F32) return 0;
  double size = 0.5;
  for (size_t key = 0; key < c->keys; key++) {
    double largest = 0;
    for (size_t i = 0; i < c->form.value_size; i++) {
      const double value = fabsf(*element(&c->v, batch, head, key, i));
      if (isfinite(value) && value > largest) largest = value;
    }
    size += weights[key] * largest;
  }
  /* One large feature makes scores coarse, up to the point where float32 takes over. */
  if (c->is_spoiled) size *= 8;
  if (c->form.scale < 0) size *= 4; /* which is the larger scale */
  return size * (precision == KP_INT8 ? 0.02 : precision == KP_BF16 ? 0.01 : 0.002);
}

static void check_row(const attention_case *c, size_t batch, size_t head, size_t query) {
  const kp_attention_form *form = &c->form;
  const size_t shared = head / (form->heads / form->kv_heads);
  const float *q = element(&c->q, batch, head, query, 0);
  double weights[MOST_KEYS], peak = -INFINITY, total = 0;
  bool zeroed[MOST_KEYS] = {0}, empty = true;
  for (size_t key = 0; key < c->keys; key++) {
    const float *k = element(&c->k, batch, shared, key, 0);
    float score = 0;
    for (size_t i = 0; i < form->size; i++) score += q[i] * k[i];
    score *= form->scale;
    for (size_t i = 0; i < form->step_count; i++) {
      score = after_step(c, i, (size_t[]){batch, head, query, key}, score, &zeroed[key]);
    }
    weights[key] = score;
    peak = score > peak ? score : peak;
    empty &= score == -INFINITY;
  }
  for (size_t key = 0; key < c->keys; key++) total += weights[key] = exp(weights[key] - peak);
  const bool zeros =
      form->softmax == KP_NAN_TO_ZERO ? isnan(total) : form->softmax == KP_EMPTY_TO_ZERO && empty;
  for (size_t key = 0; key < c->keys; key++) {
    weights[key] = zeros ? 0 : weights[key] / total * !zeroed[key];
  }
  const double tolerance = c->tolerance + rounding_error(c, batch, shared, weights);
  for (size_t i = 0; i < form->value_size; i++) {
    double expected = 0;
    for (size_t key = 0; key < c->keys; key++) {
      expected += weights[key] * *element(&c->v, batch, shared, key, i);
    }
    const float got = *element(&c->y, batch, head, query, i);
    CHECK(is_close(got, expected, tolerance), "%s on %zu x %zu: (%zu, %zu, %zu, %zu) is %g, not %g",
          c->op.spec, c->queries, c->keys, batch, head, query, i, got, expected);
  }
}

/* The linker sends the driver's calls here, one for each block that it computes. */
static size_t computed_blocks;
void __real_kp_apply_steps(const kp_score_block *block, float *scores);
void __wrap_kp_apply_steps(const kp_score_block *block, float *scores) {
  computed_blocks += block->width > 0; /* a query that is computed again alone is no block */
  __real_kp_apply_steps(block, scores);
}

/* Of four blocks of keys, the first three get the bias `fill`. One feature of the first key or of
 * its value is `odd`. Gives how many of the four are computed. */
static size_t blocks_computed(float fill, size_t feature, float odd) {
  op_case c = {0};
  SPELL(&c,
        "v3,op=attention,heads=1,kv-heads=1,size=2,value-size=2,q=blw:0:0:2,k=blw:1:0:2,"
        "v=blw:1:2:2,out=blw,scale=3f800000,steps=bias,softmax=plain");
  add_input(&c, KP_FLOAT32, (kp_shape){3, {1, 8, 2}});
  ((float *)add_input(&c, KP_FLOAT32, (kp_shape){3, {1, 256, 4}}))[feature] = odd;
  float *bias = add_input(&c, KP_FLOAT32, (kp_shape){1, {256}});
  for (size_t key = 0; key < 192; key++) bias[key] = fill;
  computed_blocks = 0;
  run_case(&c);
  free_case(&c);
  return computed_blocks / 2; /* it ran twice */
}

static void check_skipping(void) {
  enum { KEY = 0, VALUE = 2 };
  CHECK(blocks_computed(-INFINITY, KEY, 1) == 1, "an infinite mask");
  CHECK(blocks_computed(-FLT_MAX, KEY, 1e9F) == 1, "the lowest mask");
  CHECK(blocks_computed(-1e4F, KEY, 1) == 1, "an old BERT's mask");
  CHECK(blocks_computed(-1e4F, KEY, 1e4F) == 4, "a key that outweighs the mask");
  CHECK(blocks_computed(-50, KEY, 1) == 4, "a bias that leaves some weight");
  CHECK(blocks_computed(-INFINITY, KEY, NAN) == 4, "a masked key of NaN");
  CHECK(blocks_computed(-INFINITY, VALUE, INFINITY) == 4, "a masked value that is infinite");
}

enum { TOKENS = 70, PADDED = 150, SIZE = 24 };

/* One head over a sentence of `tokens`, padded to `length` with values of size `junk`. */
static void run_sentence(op_case *c, kp_precision precision, size_t tokens, size_t length,
                         float junk, const char *mask) {
  *c = (op_case){0};
  SPELL(c,
        "v4,op=attention,heads=1,kv-heads=1,size=24,value-size=24,q=blw:0:0:24,k=blw:0:24:24,"
        "v=blw:0:48:24,out=blw,scale=3e800000,steps=%s,softmax=plain,precision=%s",
        mask, kp_precisions[precision].name);
  float *x = add_input(c, KP_FLOAT32, (kp_shape){3, {1, (int64_t)length, 3L * SIZE}});
  for (size_t i = 0; i < length * 3 * SIZE; i++) {
    x[i] = i < tokens * 3 * SIZE ? sinf((float)(i * i % 1009)) : x[i] * junk;
  }
  if (!strstr(mask, "causal"))
    memset(add_input(c, KP_BOOL, (kp_shape){1, {(int64_t)length}}), 1, tokens);
  run_case(c);
}

static void check_hidden_tokens(kp_precision precision) {
  static const char *const masks[] = {"keep:ce6e6b28", "keep:ff800000:adds", "causal:ff7fffff"};
  for (size_t i = 0; i < 3; i++) {
    const size_t tokens = i ? TOKENS : 2;
    op_case alone, padded;
    run_sentence(&alone, precision, tokens, tokens, 0, masks[i]);
    run_sentence(&padded, precision, tokens, PADDED, 1e15F, masks[i]);
    CHECK(!memcmp(alone.output.data, padded.output.data, tokens * SIZE * sizeof(float)),
          "%s: padding changes the bits", alone.spec);
    free_case(&alone);
    free_case(&padded);
  }
}

static void check_random_cases(long cases, kp_precision precision) {
  for (long i = 0; i < cases; i++) {
    attention_case c;
    make_case(&c, precision);
    c.y.data = (float *)run_case(&c.op);
    const size_t rows = c.batch * c.form.heads * c.queries;
    CHECK(kp_values(kp_axes_of(&c.op.shape)) == rows * c.form.value_size, "%s", c.op.spec);
    for (size_t row = 0; row < rows; row++) {
      check_row(&c, row / c.queries / c.form.heads, row / c.queries % c.form.heads,
                row % c.queries);
    }
    free_case(&c.op);
  }
}

/* Takes features away from the machine, to reach every kernel that it can run. */
static void check_narrow_kernels(kp_machine *machine, long cases, kp_precision precision) {
  static const unsigned lost[] = {0, KP_AMX, KP_AVX512, KP_AVX_VNNI};
  const unsigned features = machine->features;
  const kp_narrow_method *last = NULL;
  for (size_t i = 0; i < sizeof lost / sizeof *lost; i++) {
    machine->features &= ~lost[i];
    const kp_narrow_method *method = kp_choose_narrow(precision, 2);
    if (i && (!method || method == last)) continue;
    last = method;
    check_random_cases(method ? cases : 3, precision);
    check_hidden_tokens(precision);
    printf(" attention%s", method ? method->arithmetic : "");
  }
  machine->features = features;
}

int main(int argc, char **argv) {
  const long cases = 30 * (argc > 1 ? strtol(argv[1], NULL, 10) : 1);
  kp_machine *machine = test_machine();
  check_skipping();
  check_random_cases(cases, KP_F32);
  printf("%s: %ld attentions;", kp_isa(), cases);
  check_narrow_kernels(machine, cases / 5, KP_INT8);
  check_narrow_kernels(machine, cases / 5, KP_INT16);
  check_narrow_kernels(machine, cases / 5, KP_BF16);
  printf("\n");
  return 0;
}
