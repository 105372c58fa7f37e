// Without the extension, XLA would compile the stock body in silence. This kernel for the marker's
// op does what the stock one does, and warns when it sees a marker.
#include <atomic>

#include "bindings/tensorflow/host.h"
#include "bindings/tensorflow/plugin.h"
#include "bindings/xla/interface.h"

namespace kpgemm {
namespace {

// Never freed: TensorFlow's threads may outlive static destructors.
std::atomic<const std::string *> pending_warning{nullptr};

void *Create(TF_OpKernelConstruction *node) {
  if (StringAttr(node, "_annc_spec")) {
    if (const std::string *warning = pending_warning.exchange(nullptr)) Warn(*warning);
  }
  return nullptr;
}

// Not through the C API, which swaps an empty tensor for a new one that lacks XLA's expression.
void Forward(void * /*kernel*/, TF_OpKernelContext *context) {
  for (int i = 0; i < tf.TF_NumInputs(context); i++) {
    tf.set_output(context, i, tf.input(context, i));
  }
}

}  // namespace

void RegisterXlaWarning(const std::string &reason) {
  if (!tf.input || !tf.set_output) return;
  pending_warning = new std::string("XLA is running packed products on slow stock ops: " + reason);
  Register({"KpgemmXlaWarning", "IdentityN", "XLA_CPU_JIT", TypeConstraint("T", TensorFlowTypes()),
            50, Create, Forward, nullptr});
}

}  // namespace kpgemm
