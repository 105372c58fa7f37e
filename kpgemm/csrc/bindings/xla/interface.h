// What the plugin hands to the XLA extension, which has no copy of the core.
#ifndef KPGEMM_BINDINGS_XLA_INTERFACE_H
#define KPGEMM_BINDINGS_XLA_INTERFACE_H

#include "ops/op.h"

namespace kpgemm {

struct Core {
  decltype(&kp_op_parse) parse;
  decltype(&kp_op_output_shape) output_shape;
  decltype(&kp_op_counts_rows) counts_rows;
  decltype(&kp_op_run) run;
};

}  // namespace kpgemm

// Registers the CustomCall and the kernel that emits it; false if XLA refuses.
extern "C" KP_API bool kpgemm_xla_register(const kpgemm::Core *functions);

#endif
