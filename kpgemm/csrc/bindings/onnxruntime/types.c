#include "types.h"

#include <stdlib.h>

#include "base/error.h"

enum { TAG_SIZE = 512 };

kp_op *kp_ort_read_tags(kp_ort_tag_reader read, const void *node, const kp_ort_type *type,
                        kp_error *error) {
  char rhs[TAG_SIZE] = {0}, lhs[TAG_SIZE] = {0}, spec[TAG_SIZE] = {0};
  const kp_tags tags = {read(type->ort, node, "rhs_format", rhs, TAG_SIZE - 1) ? rhs : NULL,
                        read(type->ort, node, "lhs_format", lhs, TAG_SIZE - 1) ? lhs : NULL,
                        read(type->ort, node, "spec", spec, TAG_SIZE - 1) ? spec : NULL};
  kp_op *op = kp_op_parse(&tags, error);
  if (!op || (type->input_count ? kp_ort_name_fits(type, op) : op->version >= 3)) return op;
  free(op);
  kp_describe(error, "a %s node cannot have the tag '%.120s'", type->name, spec);
  return NULL;
}
