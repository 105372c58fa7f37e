#include "core/op.h"

#include <stdlib.h>

#include "core/error.h"
#include "core/format.h"
#include "core/gemm.h"
#include "core/trace.h"

/* Shapes that broadcast are aligned at their last axes. */
typedef struct {
  size_t rank;
  const int64_t *dims;
} axes;

/* What checking the inputs establishes. */
typedef struct {
  const kp_tensor *x, *weight, *bias, *residual;
  axes x_batch;
  size_t batch_rank; /* the leading axes of `product` */
  size_t m;          /* in each matrix of x */
  size_t matrix_bytes;
  kp_shape product, output;
  size_t product_size, output_size;
} checked_call;

static axes axes_of(const kp_shape *shape) { return (axes){shape->rank, shape->dims}; }
static axes tensor_axes(const kp_tensor *tensor) { return (axes){tensor->rank, tensor->dims}; }

static int64_t from_end(axes shape, size_t back) {
  return back < shape.rank ? shape.dims[shape.rank - 1 - back] : 1;
}

/* False for a negative size, or where the sizes other than 0 multiply past any real tensor. */
static bool count_elements(axes shape, size_t *count) {
  size_t product = 1;
  bool empty = false;
  for (size_t i = 0; i < shape.rank; i++) {
    int64_t size = shape.dims[i];
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(product, size ? size : 1, &product)) return false;
  }
  *count = empty ? 0 : product;
  return product <= PTRDIFF_MAX / 16;
}

static bool broadcast(axes a, axes b, kp_shape *result) {
  result->rank = kp_max(a.rank, b.rank);
  for (size_t back = 0; back < result->rank; back++) {
    int64_t left = from_end(a, back), right = from_end(b, back);
    if (left != right && left != 1 && right != 1) return false;
    result->dims[result->rank - 1 - back] = left == 1 ? right : left;
  }
  return true;
}

/* The flat position in `source` that broadcasts to position `index` of `result`. */
static size_t source_index(axes source, axes result, size_t index) {
  size_t position = 0, stride = 1;
  for (size_t back = 0; back < source.rank; back++) {
    size_t size = (size_t)from_end(result, back);
    if (from_end(source, back) != 1) {
      position += index % size * stride;
      stride *= size;
    }
    index /= size;
  }
  return position;
}

static kp_dtype stored_type(kp_precision precision) {
  if (kp_element_bytes(precision) == sizeof(float)) return KP_FLOAT32;
  return precision == KP_F16_WEIGHTS ? KP_FLOAT16 : KP_BFLOAT16;
}

/* The op as if its sizes were in its tag: itself, or `scratch`. NULL after a fault. */
static const kp_op *with_sizes(const kp_op *op, const kp_tensor *inputs, size_t input_count,
                               kp_op *scratch, kp_error *error) {
  size_t expected = 2 + (size_t)op->has_bias + (size_t)op->has_residual + (size_t)op->takes_sizes;
  if (input_count != expected) {
    kp_describe(error, "the op has %zu inputs, but its tag says %zu", input_count, expected);
    return NULL;
  }
  if (!op->takes_sizes) return op;
  axes sizes = tensor_axes(&inputs[input_count - 1]);
  size_t count = 0;
  if (sizes.rank < 3 || sizes.rank > KP_MAX_RANK || sizes.dims[0] != 0 ||
      !count_elements(sizes, &count)) {
    kp_describe(error, "the last input must have shape (0, ..., k, n)");
    return NULL;
  }
  *scratch = *op;
  scratch->takes_sizes = false;
  scratch->format.k = (size_t)from_end(sizes, 1);
  scratch->format.n = (size_t)from_end(sizes, 0);
  scratch->stack.rank = sizes.rank - 3;
  for (size_t i = 0; i < scratch->stack.rank; i++) scratch->stack.dims[i] = sizes.dims[1 + i];
  return scratch;
}

static bool check_tensors(const kp_op *op, const kp_tensor *inputs, checked_call *call,
                          kp_error *error) {
  size_t input_count = 2 + (size_t)op->has_bias + (size_t)op->has_residual, size = 0;
  for (size_t i = 0; i < input_count; i++) {
    if (inputs[i].dtype != (i == 1 ? stored_type(op->format.precision) : KP_FLOAT32)) {
      return kp_fail(error, "input %zu has the wrong type for the op's tag", i);
    }
    if (inputs[i].rank > KP_MAX_RANK || !count_elements(tensor_axes(&inputs[i]), &size)) {
      return kp_fail(error, "input %zu is too large, or has over %d axes", i, KP_MAX_RANK);
    }
  }
  call->x = &inputs[0];
  call->weight = &inputs[1];
  call->bias = op->has_bias ? &inputs[2] : NULL;
  call->residual = op->has_residual ? &inputs[input_count - 1] : NULL;

  if (kp_packed_bytes(&op->format, &call->matrix_bytes) != KP_OK ||
      !count_elements(axes_of(&op->stack), &size) ||
      __builtin_mul_overflow(size, call->matrix_bytes / kp_element_bytes(op->format.precision),
                             &size)) {
    return kp_fail(error, "the op's tag describes an impossible weight");
  }
  if (call->weight->rank != 1 || (size_t)call->weight->dims[0] != size) {
    return kp_fail(error, "the packed weight must be a flat array of %zu values", size);
  }
  if (call->bias && (call->bias->rank != 1 || (size_t)call->bias->dims[0] != op->format.n)) {
    return kp_fail(error, "the bias must have shape (%zu,)", op->format.n);
  }
  return true;
}

static bool check_call(const kp_op *op, const kp_tensor *inputs, checked_call *call,
                       kp_error *error) {
  if (!check_tensors(op, inputs, call, error)) return false;
  axes x = tensor_axes(call->x);
  if (x.rank < 1 + (size_t)op->transposed) return kp_fail(error, "the input has too few axes");
  bool left = op->format.layout == KP_K4M4, has_m = x.rank > 1;
  bool k_is_last = !has_m || left == op->transposed;
  size_t k = (size_t)from_end(x, k_is_last ? 0 : 1);
  if (k != op->format.k) {
    return kp_fail(error, "the input's inner size is %zu, but the weight's is %zu", k,
                   op->format.k);
  }
  call->m = (size_t)from_end(x, k_is_last ? 1 : 0);
  call->x_batch = (axes){has_m ? x.rank - 2 : 0, x.dims};

  kp_shape *product = &call->product;
  if (!broadcast(call->x_batch, axes_of(&op->stack), product)) {
    return kp_fail(error, "the input's batch axes do not broadcast against the weight's");
  }
  call->batch_rank = product->rank;
  if (has_m && !left) product->dims[product->rank++] = (int64_t)call->m;
  product->dims[product->rank++] = (int64_t)op->format.n;
  if (has_m && left) product->dims[product->rank++] = (int64_t)call->m;

  axes residual = call->residual ? tensor_axes(call->residual) : (axes){0, NULL};
  if (!broadcast(axes_of(product), residual, &call->output)) {
    return kp_fail(error, "the added tensor does not broadcast against the product");
  }
  return (count_elements(axes_of(product), &call->product_size) &&
          count_elements(axes_of(&call->output), &call->output_size)) ||
         kp_fail(error, "the output would be too large");
}

bool kp_op_output_shape(const kp_op *op, const kp_tensor *inputs, size_t input_count,
                        kp_shape *output, kp_error *error) {
  kp_op sized;
  checked_call call;
  op = with_sizes(op, inputs, input_count, &sized, error);
  if (!op || !check_call(op, inputs, &call, error)) return false;
  output->rank = call.output.rank;
  for (size_t i = 0; i < output->rank; i++) output->dims[i] = call.output.dims[i];
  return true;
}

/* Runs `all` on each matrix of the batch, or on the batch as one matrix where it is one. */
static kp_status multiply_batch(const kp_op *op, const checked_call *call, kp_product all,
                                kp_precision *ran) {
  size_t k = op->format.k, n = op->format.n, m = call->m;
  size_t count = kp_div(call->product_size, m * n);
  kp_packed packed = {op->format, call->weight->data, call->matrix_bytes};
  bool left = op->format.layout == KP_K4M4;
  if (op->stack.rank == 0 && !left && !op->transposed) {
    all.m = count * m;
    return kp_multiply(&packed, &all, ran);
  }
  axes batch = {call->batch_rank, call->product.dims};
  for (size_t i = 0; i < count; i++) {
    kp_packed matrix = packed;
    kp_product one = all;
    if (k) {
      size_t position = source_index(axes_of(&op->stack), batch, i);
      matrix.data = (const char *)packed.data + (position * packed.bytes);
      one.x += source_index(call->x_batch, batch, i) * m * k;
    }
    one.y += i * m * n;
    if (one.residual) one.residual += i * m * n;
    kp_status status = kp_multiply(&matrix, &one, ran);
    if (status != KP_OK) return status;
  }
  return KP_OK;
}

/* The slow way, for a residual of another shape than the product's. */
static kp_status multiply_then_broadcast(const kp_op *op, const checked_call *call, kp_product all,
                                         kp_precision *ran) {
  float *output = all.y, *product = malloc(call->product_size * sizeof *product);
  if (!product) return KP_NO_MEMORY;
  const float *residual = all.residual;
  all.y = product;
  all.residual = NULL;
  all.activation = KP_NO_ACTIVATION;
  kp_status status = multiply_batch(op, call, all, ran);
  if (status == KP_OK) {
    axes result = axes_of(&call->output), left = axes_of(&call->product);
    axes right = tensor_axes(call->residual);
    size_t row = (size_t)from_end(result, 0);
    size_t left_step = from_end(left, 0) != 1, right_step = from_end(right, 0) != 1;
    for (size_t start = 0; start < call->output_size; start += row) {
      const float *a = product + source_index(left, result, start);
      const float *b = residual + source_index(right, result, start);
      for (size_t i = 0; i < row; i++) output[start + i] = a[i * left_step] + b[i * right_step];
    }
    kp_activate(op->activation, output, call->output_size);
  }
  free(product);
  return status;
}

static bool residual_fits_tiles(const checked_call *call) {
  size_t size = 0;
  return !call->residual || (count_elements(tensor_axes(call->residual), &size) &&
                             size == call->output_size && size == call->product_size);
}

bool kp_op_run(const kp_op *op, const kp_tensor *inputs, size_t input_count, float *output,
               const kp_executor *executor, const char *host, kp_error *error) {
  kp_op sized;
  checked_call call;
  op = with_sizes(op, inputs, input_count, &sized, error);
  if (!op || !check_call(op, inputs, &call, error)) return false;
  double began = kp_trace_begin();
  kp_product all = {.m = call.m,
                    .x = call.x->data,
                    .x_transposed = op->transposed,
                    .y = output,
                    .bias = call.bias ? call.bias->data : NULL,
                    .residual = call.residual ? call.residual->data : NULL,
                    .activation = op->activation,
                    .executor = executor};
  kp_precision ran = KP_F32;
  kp_status status = kp_isa() ? KP_OK : KP_BAD_ISA;
  if (status == KP_OK && call.output_size) {
    status = residual_fits_tiles(&call) ? multiply_batch(op, &call, all, &ran)
                                        : multiply_then_broadcast(op, &call, all, &ran);
  }
  if (status != KP_OK) return kp_fail(error, "%s", kp_status_message(status));
  const size_t rows = began != 0 && op->format.n ? call.product_size / op->format.n : 0;
  kp_trace_end(began, host, &op->format, rows, ran);
  return true;
}
