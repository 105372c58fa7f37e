// What the plugin hands to the XLA extension, which has no copy of the core.
#ifndef KPGEMM_BINDINGS_XLA_INTERFACE_H
#define KPGEMM_BINDINGS_XLA_INTERFACE_H

#include <cstdlib>
#include <memory>
#include <vector>

#include "ops/op.h"

namespace kpgemm {

struct FreeOp {
  void operator()(kp_op *op) const { std::free(op); }
};
using Op = std::unique_ptr<kp_op, FreeOp>;

// A call that is still to be planned. The containers must outlive it.
template <typename Inputs, typename Outputs>
kp_call NewCall(const Inputs &inputs, Outputs &outputs, const char *host, const char *name) {
  return {inputs.data(), inputs.size(), outputs.data(), outputs.size(), host, name, {}, {}, 0, 0};
}

// TensorFlow's number for each type that an op's input may have.
inline std::vector<int> TensorFlowTypes() {
  std::vector<int> types;
  for (int dtype = KP_FLOAT32; dtype < KP_DTYPES; dtype++)
    types.push_back(KP_TYPES[dtype].codes[KP_IN_TENSORFLOW]);
  return types;
}

struct Core {
  decltype(&kp_op_parse) parse;
  decltype(&kp_op_plan) plan;
  decltype(&kp_op_run) run;
};

}  // namespace kpgemm

// Registers the CustomCall and the kernel that emits it; false if XLA refuses.
extern "C" KP_API bool kpgemm_xla_register(const kpgemm::Core *functions);

#endif
