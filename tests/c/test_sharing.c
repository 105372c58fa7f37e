/* The benchmarks' layers on pools of 4 to 64 threads, which this machine need not have. A fake pool
 * runs the tasks in turn, and takes the outputs that each one writes as its size. */
#include <string.h>

#include "formats/format.h"
#include "ops/shapes.h"
#include "support.h"

enum { MOST_THREADS = 64, UNWRITTEN = 0xff };
/* The multiply-adds that certainly pay for a thread, about 12 µs, and those that a value of an op
 * without products is worth. */
static const double THREAD_WORK = 0x1p20, VALUE_WORK = 16;
/* How much more than an even share the busiest thread may get. */
static const double MOST_EXCESS = 1.65;

typedef struct {
  size_t threads;
  const uint32_t *output;
  size_t values, written;
  size_t busiest;    /* the outputs of each run's busiest thread, summed over the runs */
  size_t most_tasks; /* in any run */
} fake_pool;

static size_t newly_written(fake_pool *pool) {
  const size_t before = pool->written;
  size_t written = 0;
  for (size_t i = 0; i < pool->values; i++) written += pool->output[i] != UINT32_MAX;
  pool->written = written;
  return written - before;
}

/* Each task goes to the thread that is free first. */
static void run_and_record(void *host, size_t count, kp_task task, void *arg) {
  fake_pool *pool = host;
  pool->busiest += newly_written(pool); /* by the caller alone */
  size_t loads[MOST_THREADS] = {0}, most = 0;
  for (size_t index = 0; index < count; index++) {
    size_t idlest = 0;
    for (size_t i = 0; i < pool->threads; i++) idlest = loads[i] < loads[idlest] ? i : idlest;
    task(arg, index);
    loads[idlest] += newly_written(pool);
    most = kp_max(most, loads[idlest]);
  }
  pool->busiest += most;
  pool->most_tasks = kp_max(pool->most_tasks, count);
}

static char spec[512];
#define SPELL(...) (void)snprintf(spec, sizeof spec, __VA_ARGS__)
#define SHAPE(...) ((kp_shape){sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), {__VA_ARGS__}})
#define CHECK_OP(work, ...) \
  check_op(work, (kp_shape[]){__VA_ARGS__}, sizeof((kp_shape[]){__VA_ARGS__}) / sizeof(kp_shape))

static size_t checked_splits;

static void check_pool(const kp_op *op, kp_call call, size_t threads) {
  fake_pool pool = {threads, (const uint32_t *)call.outputs->data,
                    .values = kp_values(kp_axes_of(&call.outputs->shape))};
  memset(call.outputs->data, UNWRITTEN, pool.values * sizeof(float));
  const kp_executor executor = {run_and_record, &pool, threads};
  call.executor = &executor;
  kp_error error;
  CHECK(kp_op_run(op, &call, &error), "%s: %s", spec, error.text);
  pool.busiest += newly_written(&pool);
  const double excess = (double)(pool.busiest * threads) / (double)pool.values;
  /* A large pool may leave a few threads out, where the layer does not divide by their number. */
  CHECK(pool.written == pool.values && pool.most_tasks >= threads - (threads / 8) &&
            excess <= MOST_EXCESS,
        "%s: %zu tasks for %zu threads, of which the busiest has %.2f shares", spec,
        pool.most_tasks, threads, excess);
  checked_splits++;
}

/* Runs `spec` on zeros of these shapes, with each pool that `work` multiply-adds can pay for. */
static void check_op(double work, const kp_shape *shapes, size_t count) {
  kp_error error;
  const bool is_product = strstr(spec, "op=matmul");
  kp_op *op = kp_op_parse(&(kp_tags){is_product ? "kn16" : NULL, .spec = spec}, &error);
  CHECK(op && op->input_count == count, "%s: %s", spec, op ? "inputs" : error.text);
  kp_tensor inputs[KP_MAX_INPUTS];
  for (size_t i = 0; i < count; i++) {
    const kp_dtype type = op->input_types[i];
    void *zeros = calloc(kp_values(kp_axes_of(&shapes[i])), kp_dtype_bytes(type));
    /* These are a decoder's lengths: its last key's position, and then the number of keys. */
    if (type == KP_SINT32) *(int32_t *)zeros = (int32_t)shapes->dims[1] - (i + 1 < count);
    inputs[i] = (kp_tensor){type, shapes[i].rank, shapes[i].dims, zeros};
  }
  kp_result outputs[3];
  kp_call call = {inputs, count, outputs, op->output_count, .host = "test"};
  CHECK(kp_op_plan(op, &call, &error), "%s: %s", spec, error.text);
  for (size_t i = 0; i < op->output_count; i++)
    outputs[i].data = calloc(kp_values(kp_axes_of(&outputs[i].shape)), sizeof(float));
  call.scratch = aligned_alloc(KP_CACHE_LINE, kp_round_up(call.scratch_bytes + 1, KP_CACHE_LINE));
  static const size_t POOLS[] = {4, 6, 16, 32, MOST_THREADS};
  for (size_t i = 0; i < sizeof POOLS / sizeof *POOLS; i++) {
    if (work >= THREAD_WORK * (double)POOLS[i]) check_pool(op, call, POOLS[i]);
  }
  for (size_t i = 0; i < count; i++) free((void *)inputs[i].data);
  for (size_t i = 0; i < op->output_count; i++) free(outputs[i].data);
  free(call.scratch);
  free(op);
}

static kp_shape packed(kp_precision precision, size_t k, size_t n, size_t matrices) {
  size_t bytes = 0;
  CHECK(kp_packed_bytes(&(kp_format){KP_KN16, precision, k, n}, &bytes) == KP_OK, "size");
  return SHAPE((int64_t)(matrices * bytes / kp_element_bytes(precision)));
}

static double gain(kp_precision precision) { return precision == KP_INT8 ? 4 : 1; }

/* A row or two wait for the weights, and take as long as four. */
static void check_product(kp_precision precision, int m, int k, int n) {
  SPELL("v3,op=matmul,k=%d,n=%d,precision=%s", k, n, kp_precisions[precision].name);
  CHECK_OP((m < 4 ? 4.0 : m) * k * n / gain(precision), SHAPE(m, k), packed(precision, k, n, 1));
}

typedef struct {
  int side, size, stride, channels, filters, groups;
  const char *form; /* in int8, if it has a stored one */
  int terms;        /* of that form */
} conv_layer;

static void check_conv(kp_precision precision, conv_layer c) {
  const bool is_stored = precision == KP_INT8 && c.form;
  const int pad = c.size / 2, depth = c.channels / c.groups, k = c.size * c.size * depth;
  SPELL(
      "v4,op=conv,size=%dx%d,strides=%dx%d,dilations=1x1,padding=%dx%dx%dx%d,channels=%d,"
      "filters=%d,groups=%d,precision=%s%s%s",
      c.size, c.size, c.stride, c.stride, pad, pad, pad, pad, c.channels, c.filters, c.groups,
      kp_precisions[precision].name, is_stored ? ",form=" : "", is_stored ? c.form : "");
  const double pixels = (double)c.side * c.side / (c.stride * c.stride);
  const double winograd = c.size == 3 && c.stride == 1 && c.groups == 1 ? 3 : 1;
  CHECK_OP(pixels * c.filters * (VALUE_WORK + (k / gain(precision) / winograd)),
           SHAPE(1, c.side, c.side, c.channels),
           is_stored ? packed(precision, depth, (size_t)c.filters * c.terms, 1)
                     : packed(precision, k, c.filters, 1));
}

/* Of rankers, MiniLM, BERT, SmolLM2, the ResNets and a detector. */
static void check_weighted_layers(kp_precision precision) {
  static const int PRODUCTS[][3] = {
      {16, 845, 1024}, {64, 845, 1024},  {64, 400, 400},   {512, 512, 256}, {128, 384, 384},
      {16, 384, 1536}, {128, 1536, 384}, {128, 768, 3072}, {1, 576, 49152}, {1, 2048, 1000}};
  for (size_t i = 0; i < sizeof PRODUCTS / sizeof *PRODUCTS; i++)
    check_product(precision, PRODUCTS[i][0], PRODUCTS[i][1], PRODUCTS[i][2]);
  static const conv_layer LAYERS[] = {
      {56, 3, 1, 64, 64, 1, "winograd4", 36},   {28, 3, 1, 128, 128, 1, "winograd4", 36},
      {14, 3, 1, 256, 256, 1, "winograd2", 16}, {7, 3, 1, 512, 512, 1, "winograd2", 16},
      {80, 3, 1, 128, 128, 1, "winograd4", 36}, {40, 3, 1, 256, 256, 1, "winograd4", 36},
      {28, 3, 1, 512, 512, 1, "winograd4", 36}, {56, 3, 2, 128, 128, 1, "direct", 9},
      {14, 3, 2, 512, 512, 1, "direct", 9},     {56, 1, 1, 64, 256, 1, NULL, 0},
      {14, 1, 1, 1024, 256, 1, NULL, 0},        {7, 1, 1, 512, 2048, 1, NULL, 0},
      {56, 1, 2, 256, 512, 1, NULL, 0},         {28, 1, 2, 512, 1024, 1, NULL, 0},
      {14, 1, 2, 1024, 2048, 1, NULL, 0}};
  for (size_t i = 0; i < sizeof LAYERS / sizeof *LAYERS; i++) check_conv(precision, LAYERS[i]);

  const char *name = kp_precisions[precision].name;
  SPELL(
      "v4,op=conv,size=2x2,strides=2x2,dilations=1x1,padding=0x0x0x0,channels=128,filters=64,"
      "groups=1,precision=%s,transposed,output-padding=0x0",
      name);
  CHECK_OP(128.0 * 128 * 128 * 256 / gain(precision), SHAPE(1, 128, 128, 128),
           packed(precision, 128, 256, 1));
  for (int rows = 64; rows <= 2048; rows *= 32) {
    SPELL(
        "v3,op=chain,panel=16,widths=150x200x200x100,precisions=%dx%dx%d,biases=0x0x0,"
        "activations=1x1x0",
        precision, precision, precision);
    CHECK_OP(rows * 90000.0 / gain(precision), SHAPE(rows, 150), packed(precision, 150, 200, 1),
             packed(precision, 200, 200, 1), packed(precision, 200, 100, 1));
  }
}

static void check_attention(int heads, int size, int length) {
  const int width = heads * size;
  SPELL(
      "v3,op=attention,heads=%d,kv-heads=%d,size=%d,value-size=%d,q=blw:0:0:%d,k=blw:0:%d:%d,"
      "v=blw:0:%d:%d,out=blw,scale=3e000000,softmax=plain",
      heads, heads, size, size, size, width, size, 2 * width, size);
  CHECK_OP(2.0 * length * length * width, SHAPE(1, length, 3L * width));
}

static void check_other_layers(void) {
  check_conv(KP_F32, (conv_layer){224, 7, 2, 3, 64, 1, NULL, 0});
  check_conv(KP_F32, (conv_layer){112, 3, 2, 64, 64, 64, NULL, 0});
  check_conv(KP_F32, (conv_layer){56, 5, 1, 120, 120, 120, NULL, 0});
  check_attention(12, 32, 128);
  check_attention(12, 64, 197);
  check_attention(6, 64, 1500);
  SPELL(
      "v4,op=cached-attention,heads=9,kv-heads=3,size=64,scale=3e000000,cap=00000000,window=0,"
      "packed,precision=f32");
  CHECK_OP(512.0 * 512 * 576, SHAPE(1, 512, 960), SHAPE(1), SHAPE(1));
  SPELL("v3,op=norm,size=768,epsilon=2b8cbccc,centered");
  CHECK_OP(VALUE_WORK * 1500 * 768, SHAPE(1, 1500, 768));
  SPELL("v3,op=gate,size=1536,activation=silu");
  CHECK_OP(VALUE_WORK * 512 * 1536, SHAPE(1, 512, 3072));
  SPELL("v3,op=rotary,heads=3,size=64,rotated=64,x=blw:0:0:64");
  CHECK_OP(VALUE_WORK * 4096 * 192, SHAPE(1, 4096, 192), SHAPE(4096, 64), SHAPE(4096, 64));
  SPELL("v3,op=pool,mode=max,size=3x3,strides=2x2,dilations=1x1,padding=1x1x1x1");
  CHECK_OP(VALUE_WORK * 112 * 112 * 64, SHAPE(1, 112, 112, 64));
  SPELL("v3,op=resize,mode=linear,scales=2x2");
  CHECK_OP(VALUE_WORK * 128 * 128 * 64, SHAPE(1, 64, 64, 64));
  SPELL("v4,op=formula,operands=1,steps=sin:0");
  CHECK_OP(VALUE_WORK * 8192 * 128, SHAPE(1, 8192, 128));
}

int main(void) {
  ((kp_machine *)kp_this_machine())->l2 = 1 << 20; /* the same tilings on every machine */
  check_weighted_layers(KP_F32);
  check_weighted_layers(KP_INT8);
  check_other_layers();
  CHECK(checked_splits > 150, "only %zu splits were checked", checked_splits);
  printf("%s: sharing ok\n", kp_isa());
  return 0;
}
