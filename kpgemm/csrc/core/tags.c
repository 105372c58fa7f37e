/* Reads an op's tags. The grammar is strict, in the order that kpgemm/_op.py writes. */
#include <string.h>

#include "core/error.h"
#include "core/format.h"
#include "core/op.h"

static bool take(const char **text, const char *prefix) {
  size_t length = strlen(prefix);
  if (strncmp(*text, prefix, length) != 0) return false;
  *text += length;
  return true;
}

static bool take_number(const char **text, size_t *number) {
  size_t digits = strspn(*text, "0123456789");
  if (digits == 0 || digits > 10) return false;
  for (*number = 0; digits--; (*text)++) *number = (*number * 10) + (size_t)(**text - '0');
  return true;
}

/* Takes one whole field that is among names[first..count), and gives its position. */
static bool take_name(const char **text, const char *const *names, int first, int count,
                      int *position) {
  size_t length = strcspn(*text, ",");
  for (*position = first; *position < count; (*position)++) {
    if (strlen(names[*position]) == length && take(text, names[*position])) return true;
  }
  return false;
}

static bool take_stack(const char **text, kp_shape *stack) {
  do {
    size_t size = 0;
    if (stack->rank == KP_MAX_RANK - 2 || !take_number(text, &size)) return false;
    stack->dims[stack->rank++] = (int64_t)size;
  } while (take(text, "x"));
  return true;
}

static bool take_sizes(const char **text, kp_format *format) {
  return take(text, "k=") && take_number(text, &format->k) && take(text, ",n=") &&
         take_number(text, &format->n) && take(text, ",");
}

static bool read_spec(const char *text, kp_op *op) {
  int precision = 0, activation = 0;
  const bool sized = !op->takes_sizes;
  if ((sized && !take_sizes(&text, &op->format)) || !take(&text, "precision=") ||
      !take_name(&text, kp_precision_names, 0, KP_PRECISIONS, &precision)) {
    return false;
  }
  if (sized && take(&text, ",stack=") && !take_stack(&text, &op->stack)) return false;
  op->transposed = take(&text, ",transposed");
  op->has_bias = take(&text, ",bias");
  op->has_residual = take(&text, ",residual");
  if (take(&text, ",activation=") &&
      !take_name(&text, kp_activation_names, KP_RELU, KP_ACTIVATIONS, &activation)) {
    return false;
  }
  op->format.precision = (kp_precision)precision;
  op->activation = (kp_activation)activation;
  size_t bytes = 0;
  return *text == '\0' && kp_packed_bytes(&op->format, &bytes) == KP_OK;
}

bool kp_op_parse(const char *rhs_format, const char *lhs_format, const char *spec, kp_op *op,
                 kp_error *error) {
  *op = (kp_op){0};
  if (!rhs_format == !lhs_format || !spec) {
    return kp_fail(error, "an op needs a spec tag and one of rhs_format and lhs_format");
  }
  const char *tag = rhs_format ? rhs_format : lhs_format, *rest = tag;
  int layout = 0;
  if (!take_name(&rest, kp_layout_names, 0, KP_LAYOUTS, &layout) || *rest ||
      (layout == KP_K4M4) != !rhs_format) {
    return kp_fail(error, "'%.40s' is no layout for a %s operand", tag,
                   rhs_format ? "right" : "left");
  }
  op->format.layout = (kp_layout)layout;
  rest = spec;
  op->takes_sizes = take(&rest, "v2,");
  if (!op->takes_sizes && !take(&rest, "v1,")) {
    return kp_fail(error, "the tag '%.80s' is not of format version 1 or 2; upgrade annc-opt",
                   spec);
  }
  return read_spec(rest, op) || kp_fail(error, "the tag '%.160s' is damaged", spec);
}
