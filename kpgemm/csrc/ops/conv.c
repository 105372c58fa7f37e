/* activation(convolution + bias + residual), on the inputs (x, filter[, bias][, residual]),
 * which any further parts of x follow.
 * kpgemm/shared/ops/conv.py describes the tag. */
#include "ops/conv.h"

#include <string.h>

#include "driver/conv/conv.h"
#include "formats/format.h"
#include "ops/residual.h"
#include "ops/spread.h"

typedef struct {
  kp_window window;
  size_t channels, groups;
  size_t part_count, parts[KP_MOST_PARTS]; /* the channels of each tensor that x is made of */
  kp_format format; /* of the filter as a matrix, whose columns are the filters */
  bool has_stored_form;
  kp_conv_form stored_form;
  kp_format matrix; /* as stored: `format`, or one group's matrix of a stored form */
  size_t filter_bytes;
  bool reads_channels_first, writes_channels_first, has_bias, has_residual;
  kp_nonlinearity activation;
  kp_spread_tag spread; /* of a transposed layer, whose window and format are a 1 x 1 layer's */
} convolution;

static bool is_transposed(const convolution *op) { return op->spread.window.rank; }

static size_t output_channels(const convolution *op) {
  return kp_div(op->format.n, kp_spread_taps(&op->spread));
}

static bool take_activation(const char **text, int version, kp_nonlinearity *activation) {
  if (!kp_take_activation(text, KP_CLIP + 1, activation)) return false;
  if (activation->kind == KP_CLIP) {
    return version >= 4 && kp_take_float(text, ",low=", &activation->low) &&
           kp_take_float(text, ",high=", &activation->high) && activation->low <= activation->high;
  }
  return activation->kind != KP_LEAKY_RELU || kp_take_float(text, ",slope=", &activation->slope);
}

static bool is_product(const convolution *op) {
  const kp_window *window = &op->window;
  bool product = op->groups == 1;
  for (size_t i = 0; i < window->rank; i++) {
    product &= window->size[i] == 1 && !window->padding[i] && !window->padding[window->rank + i];
  }
  return product;
}

/* A stored form is named as in the trace, without the "conv-". */
static bool take_form(const char **text, convolution *op) {
  op->has_stored_form = kp_take(text, ",form=");
  for (kp_conv_form form = 0; op->has_stored_form && form < KP_CONV_FORMS; form++) {
    op->stored_form = form;
    if (kp_take_word(text, kp_conv_methods[form].name + strlen("conv-"))) return true;
  }
  return !op->has_stored_form;
}

/* driver/conv/stored.h describes the matrices. */
static bool describe_stored_form(convolution *op) {
  kp_conv conv = {0};
  const int64_t any_sides[] = {1, 1};
  kp_place_window(&op->window, any_sides, &conv.rows, &conv.columns, NULL);
  op->matrix.k = op->channels / op->groups;
  const size_t filters = kp_round_up(op->format.n / op->groups, KP_INTEGER_PANEL);
  return kp_precisions[op->format.precision].storage->scheme && op->matrix.k <= KP_MOST_SEGMENT &&
         kp_can_store(&conv, op->stored_form) &&
         !__builtin_mul_overflow(filters, kp_form_terms(&conv, op->stored_form), &op->matrix.n) &&
         kp_packed_bytes(&op->matrix, &op->filter_bytes) == KP_OK &&
         !__builtin_mul_overflow(op->filter_bytes, op->groups, &op->filter_bytes);
}

static bool describe_filter(convolution *op, int version) {
  kp_format *format = &op->format;
  if (!op->channels || !format->n || !op->groups || op->channels % op->groups ||
      output_channels(op) % op->groups) {
    return false;
  }
  if (version < 4 && (op->has_stored_form || (format->precision != KP_F32 && !is_product(op)))) {
    return false;
  }
  format->layout = KP_KN16;
  format->k = op->channels / op->groups;
  for (size_t i = 0; i < op->window.rank; i++) {
    if (__builtin_mul_overflow(format->k, op->window.size[i], &format->k)) return false;
  }
  op->matrix = *format;
  if (kp_packed_bytes(format, &op->filter_bytes) != KP_OK) return false;
  if (op->has_stored_form) return describe_stored_form(op);
  /* One tap's matrix is stored alike for the direct form, which reads parts without a copy. */
  if (op->part_count > 1 && is_product(op)) {
    convolution direct = *op;
    direct.has_stored_form = true;
    direct.stored_form = KP_DIRECT;
    if (describe_stored_form(&direct)) *op = direct;
  }
  return op->groups == 1 || kp_precisions[format->precision].conv_forms >> KP_DIRECT & 1;
}

static bool take_parts(const char **text, convolution *op) {
  op->part_count = 1;
  op->parts[0] = op->channels;
  if (!kp_take(text, ",parts=")) return true;
  op->part_count = kp_take_sizes(text, "", 1, KP_MOST_PARTS, op->parts);
  size_t channels = 0;
  for (size_t i = 0; i < op->part_count; i++) channels += op->parts[i];
  return op->part_count > 1 && channels == op->channels && op->groups == 1 &&
         !op->reads_channels_first;
}

static bool parse(const char **text, kp_op *op) {
  convolution *self = op->state;
  if (!kp_take_window(text, &self->window) ||
      !kp_take_number(text, ",channels=", &self->channels) ||
      !kp_take_number(text, ",filters=", &self->format.n) ||
      !kp_take_number(text, ",groups=", &self->groups) ||
      !kp_take_precision(text, op->version, &self->format.precision) || !take_form(text, self)) {
    return false;
  }
  self->reads_channels_first = kp_take_word(text, ",reads-channels-first");
  self->writes_channels_first = kp_take_word(text, ",writes-channels-first");
  self->has_bias = kp_take_word(text, ",bias");
  self->has_residual = kp_take_word(text, ",residual");
  kp_add_input(op, KP_FLOAT32);
  kp_add_input(op, kp_stored_type(self->format.precision));
  if (self->has_bias) kp_add_input(op, KP_FLOAT32);
  if (self->has_residual) kp_add_input(op, KP_FLOAT32);
  if (!take_activation(text, op->version, &self->activation) || !take_parts(text, self))
    return false;
  for (size_t i = 1; i < self->part_count; i++) kp_add_input(op, KP_FLOAT32);
  return kp_take_spread(text, op->version, &self->window, &self->format.n, &self->spread) &&
         describe_filter(self, op->version);
}

static size_t residual_index(const convolution *op) { return 2 + (size_t)op->has_bias; }

static size_t part_index(const convolution *op, size_t part) {
  return part ? residual_index(op) + op->has_residual + part - 1 : 0;
}

static const int64_t *image_dims(const convolution *op, kp_axes x) {
  return x.dims + (op->reads_channels_first ? 2 : 1);
}

/* The shape before any residual is added. x has the right rank, and its sizes may be unknown. */
static void convolved_shape(const convolution *op, kp_axes x, kp_shape *output) {
  const size_t first_image_axis = op->writes_channels_first ? 2 : 1;
  output->rank = x.rank;
  output->dims[0] = x.dims[0];
  output->dims[op->writes_channels_first ? 1 : x.rank - 1] = (int64_t)output_channels(op);
  for (size_t i = 0; i < op->window.rank; i++) {
    const int64_t input = image_dims(op, x)[i];
    output->dims[first_image_axis + i] = is_transposed(op)
                                             ? kp_spread_outputs(&op->spread, i, input)
                                             : kp_window_outputs(&op->window, i, input);
  }
}

static bool check_image(const convolution *op, kp_axes x, kp_shape *convolved, kp_error *error) {
  if (x.rank != op->window.rank + 2) {
    return kp_fail(error, "the input has %zu axes, but the convolution takes %zu", x.rank,
                   op->window.rank + 2);
  }
  const size_t channels = (size_t)x.dims[op->reads_channels_first ? 1 : x.rank - 1];
  if (channels != op->parts[0]) {
    return kp_fail(error, "the input has %zu channels, but the filter takes %zu", channels,
                   op->parts[0]);
  }
  if (!kp_check_window(&op->window, image_dims(op, x), error)) return false;
  if (!kp_check_spread(&op->spread, image_dims(op, x), error)) return false;
  convolved_shape(op, x, convolved);
  size_t size = 0;
  return kp_count_values(kp_axes_of(convolved), &size) ||
         kp_fail(error, "the output would be too large");
}

/* The first part has been checked. */
static bool check_other_parts(const convolution *op, const kp_tensor *inputs, kp_error *error) {
  const size_t last = inputs[0].rank - 1;
  for (size_t i = 1; i < op->part_count; i++) {
    const kp_tensor *part = &inputs[part_index(op, i)];
    if (part->rank != last + 1 || (size_t)part->dims[last] != op->parts[i] ||
        memcmp(part->dims, inputs[0].dims, last * sizeof *part->dims) != 0) {
      return kp_fail(error, "input %zu must have the first one's batch and image, and %zu channels",
                     part_index(op, i), op->parts[i]);
    }
  }
  return true;
}

static bool plan(const void *state, kp_call *call, kp_error *error) {
  const convolution *op = state;
  call->row_axes = !op->has_residual && op->part_count == 1;
  const size_t values = op->filter_bytes / kp_element_bytes(op->format.precision);
  if (!kp_is_vector(&call->inputs[1], values)) {
    return kp_fail(error, "the packed filter must be a flat array of %zu values", values);
  }
  if (op->has_bias && !kp_is_vector(&call->inputs[2], output_channels(op))) {
    return kp_fail(error, "the bias must have shape (%zu,)", output_channels(op));
  }
  kp_shape convolved;
  if (!check_image(op, kp_tensor_axes(call->inputs),
                   op->has_residual ? &convolved : &call->outputs->shape, error) ||
      !check_other_parts(op, call->inputs, error)) {
    return false;
  }
  return !op->has_residual ||
         kp_plan_residual(kp_axes_of(&convolved), &call->inputs[residual_index(op)], call) ||
         kp_fail(error, "the added tensor does not broadcast against the convolution");
}

static bool infer_shapes(const void *state, const kp_tensor *inputs, kp_result *outputs) {
  static const int64_t unknown[] = {KP_UNKNOWN, KP_UNKNOWN, KP_UNKNOWN, KP_UNKNOWN};
  const convolution *op = state;
  const size_t rank = op->window.rank + 2;
  kp_shape convolved, *output = &outputs->shape;
  convolved_shape(op, (kp_axes){rank, inputs[0].rank == rank ? inputs[0].dims : unknown},
                  op->has_residual ? &convolved : output);
  return !op->has_residual ||
         kp_infer_residual(kp_axes_of(&convolved), &inputs[residual_index(op)], output);
}

/* The layer's shapes, for an x that has been checked. */
static kp_conv layer_of(const convolution *op, kp_axes x) {
  kp_conv conv = {.images = (size_t)x.dims[0],
                  .channels = op->channels,
                  .filters = op->format.n,
                  .groups = op->groups,
                  .lanes = kp_best_conv_kernels()->lanes,
                  .reads_channels_first = op->reads_channels_first,
                  .writes_channels_first = op->writes_channels_first,
                  .filter = {op->matrix, NULL, op->filter_bytes},
                  .has_stored_form = op->has_stored_form,
                  .stored_form = op->stored_form,
                  .activation = op->activation};
  for (size_t i = 0; i < op->part_count; i++) conv.x[i].channels = op->parts[i];
  kp_place_window(&op->window, image_dims(op, x), &conv.rows, &conv.columns, NULL);
  return conv;
}

static kp_status convolve(const convolution *op, const kp_conv *conv, const kp_call *call,
                          kp_trace *trace) {
  if (is_transposed(op)) {
    const int64_t *sides = image_dims(op, kp_tensor_axes(call->inputs));
    const kp_spread spread = kp_place_spread(&op->spread, sides);
    return kp_convolve_transposed(conv, &spread, call->executor, trace);
  }
  const kp_tiling tiling = kp_plan_tiling(conv, kp_choose_form(conv), kp_this_machine()->l2);
  return kp_convolve(conv, &tiling, call->executor, trace);
}

static kp_status run(const void *state, const kp_call *call, kp_trace *trace) {
  const convolution *op = state;
  const kp_tensor *inputs = call->inputs;
  const kp_tensor *residual = op->has_residual ? &inputs[residual_index(op)] : NULL;
  kp_conv conv = layer_of(op, kp_tensor_axes(&inputs[0]));
  for (size_t i = 0; i < op->part_count; i++) conv.x[i].data = inputs[part_index(op, i)].data;
  conv.filter.data = inputs[1].data;
  conv.bias = op->has_bias ? inputs[2].data : NULL;
  const bool adds_later = residual && call->scratch_bytes;
  conv.residual = residual && !adds_later ? residual->data : NULL;
  conv.y = adds_later ? call->scratch : call->outputs->data;
  if (adds_later) conv.activation.kind = KP_NO_ACTIVATION;

  kp_trace unread;
  if (!trace) trace = &unread;
  const size_t pixels = conv.images * conv.rows.output * conv.columns.output;
  *trace = (kp_trace){"conv", NULL, pixels, op->format.k, op->format.n};
  if (kp_values(kp_axes_of(&call->outputs->shape)) == 0) return KP_OK;
  const kp_status status = convolve(op, &conv, call, trace);
  if (adds_later && status == KP_OK) {
    kp_shape convolved;
    convolved_shape(op, kp_tensor_axes(inputs), &convolved);
    kp_add_residual(kp_axes_of(&convolved), residual, op->activation, call);
  }
  return status;
}

const kp_op_kind kp_conv_kind = {"conv", sizeof(convolution), parse, plan, infer_shapes, run};

bool kp_plan_conv(const kp_op *op, const kp_shape *x, size_t buffer_bytes, size_t lanes,
                  kp_conv_plan *plan, kp_error *error) {
  if (op->kind != &kp_conv_kind) return kp_fail(error, "the op is no convolution");
  const convolution *self = op->state;
  kp_shape convolved;
  size_t size = 0;
  if (!kp_count_values(kp_axes_of(x), &size)) return kp_fail(error, "the input is too large");
  if (!check_image(self, kp_axes_of(x), &convolved, error)) return false;
  if (!size || !kp_values(kp_axes_of(&convolved))) return kp_fail(error, "the image is empty");
  kp_conv conv = layer_of(self, kp_axes_of(x));
  conv.is_hypothetical = lanes != 0;
  if (lanes) conv.lanes = lanes;
  const kp_tiling tiling = kp_plan_tiling(&conv, kp_choose_form(&conv), buffer_bytes);
  const size_t held_filters = kp_largest_part(tiling.filters);
  const double residual = self->has_residual ? (double)kp_values(kp_axes_of(&convolved)) : 0;
  *plan = (kp_conv_plan){kp_conv_methods[tiling.form].name,
                         kp_largest_part(tiling.images),
                         kp_largest_part(tiling.rows),
                         kp_largest_part(tiling.columns),
                         tiling.step_channels,
                         kp_min(tiling.step_filters, held_filters),
                         held_filters,
                         kp_tiling_buffer_bytes(&conv, &tiling),
                         kp_tiling_bytes_moved(&conv, &tiling) + (residual * sizeof(float)),
                         kp_form_multiplications(&conv, tiling.form),
                         kp_form_work(&conv, tiling.form)};
  if (is_transposed(self)) {
    const kp_spread spread = kp_place_spread(&self->spread, image_dims(self, kp_axes_of(x)));
    const kp_spread_plan own = kp_plan_spread(&conv, &spread, buffer_bytes);
    plan->form = "conv-transposed";
    plan->images = own.images;
    plan->rows = own.rows;
    plan->columns = own.columns;
    plan->buffer_bytes = own.buffer_bytes;
    plan->bytes_moved = own.bytes_moved + (residual * sizeof(float));
  }
  return true;
}
