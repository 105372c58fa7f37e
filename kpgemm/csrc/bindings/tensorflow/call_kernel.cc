// The kernel that runs a tagged PartitionedCall in TensorFlow's own executor.
#include <algorithm>
#include <array>

#include "bindings/tensorflow/host.h"
#include "bindings/tensorflow/lend.h"
#include "bindings/tensorflow/plugin.h"
#include "bindings/xla/interface.h"

namespace kpgemm {
namespace {

// ConfigProto{experimental{session_metadata{name: "kpgemm.v1"}}}: SELECTOR in ops/call.py.
constexpr char kSelector[] = "\x82\x01\x0d\x5a\x0b\x0a\x09kpgemm.v1";

struct Node {
  Op op;
  std::string name;
};

struct DeleteTensor {
  void operator()(TF_Tensor *tensor) const { tf.TF_DeleteTensor(tensor); }
};
using Tensor = std::unique_ptr<TF_Tensor, DeleteTensor>;

void Reject(const Status &status, const char *reason) {
  tf.TF_SetStatus(status.get(), TF_INVALID_ARGUMENT, (std::string("kpgemm: ") + reason).c_str());
}

// A tensor with more axes than `dims` holds is refused by the core, from its rank alone.
kp_tensor View(const TF_Tensor *tensor, int64_t (&dims)[KP_MAX_RANK]) {
  int rank = tf.TF_NumDims(tensor);
  for (int axis = 0; axis < std::min<int>(rank, KP_MAX_RANK); axis++) {
    dims[axis] = tf.TF_Dim(tensor, axis);
  }
  return {kp_dtype_in(KP_IN_TENSORFLOW, tf.TF_TensorType(tensor)), static_cast<size_t>(rank), dims,
          tf.TF_TensorData(tensor)};
}

void Run(const Node &node, TF_OpKernelContext *context, const Status &status) {
  int count = tf.TF_NumInputs(context);
  if (count > KP_MAX_INPUTS) return Reject(status, "the tagged call has too many inputs");
  Tensor held[KP_MAX_INPUTS];
  int64_t dims[KP_MAX_INPUTS][KP_MAX_RANK];
  std::array<kp_tensor, KP_MAX_INPUTS> inputs;
  for (int i = 0; i < count; i++) {
    TF_Tensor *tensor = nullptr;
    tf.TF_GetInput(context, i, &tensor, status.get());
    if (!Ok(status)) return;
    held[i].reset(tensor);
    inputs[i] = View(tensor, dims[i]);
  }

  std::vector<kp_result> outputs(tf.TF_NumOutputs(context));
  kp_call call = NewCall(inputs, outputs, "tensorflow", node.name.c_str());
  call.input_count = count;
  kp_error error;
  if (!kp_op_plan(node.op.get(), &call, &error)) return Reject(status, error.text);
  for (size_t i = 0; i < outputs.size(); i++) {
    const kp_shape &shape = outputs[i].shape;
    size_t bytes = sizeof(float);
    for (size_t axis = 0; axis < shape.rank; axis++) bytes *= shape.dims[axis];
    // The context keeps the memory after this handle is gone.
    const Tensor output(tf.TF_AllocateOutput(context, static_cast<int>(i), TF_FLOAT, shape.dims,
                                             static_cast<int>(shape.rank), bytes, status.get()));
    if (!Ok(status)) return;
    outputs[i].data = static_cast<float *>(tf.TF_TensorData(output.get()));
  }

  EigenDevice device = tf.eigen_device ? *tf.eigen_device(context) : EigenDevice{nullptr, 1};
  const LentPool pool(device.pool, device.threads);
  if (!pool.RunOp(kp_op_run, node.op.get(), call, &error)) Reject(status, error.text);
}

void Compute(void *node, TF_OpKernelContext *context) {
  // Grappler takes the output away from a call that only control edges depend on.
  if (tf.TF_NumOutputs(context) == 0) return;
  Status status = NewStatus();
  Run(*static_cast<const Node *>(node), context, status);
  if (!Ok(status)) tf.TF_OpKernelContext_Failure(context, status.get());
}

// The core would stop reading at a zero byte; an empty tag is one that it refuses.
const char *Text(const std::optional<std::string> &tag) {
  if (!tag) return nullptr;
  return tag->find('\0') == std::string::npos ? tag->c_str() : "";
}

void *Create(TF_OpKernelConstruction *node) {
  const auto rhs = StringAttr(node, "_annc_rhs_format"), lhs = StringAttr(node, "_annc_lhs_format");
  const auto spec = StringAttr(node, "_annc_spec");
  const kp_tags tags{Text(rhs), Text(lhs), Text(spec)};
  const TF_StringView name = tf.TF_OpKernelConstruction_GetName(node);
  kp_error error;
  if (Op op{kp_op_parse(&tags, &error)}) return new Node{std::move(op), {name.data, name.len}};
  Status status = NewStatus();
  Reject(status, error.text);
  tf.TF_OpKernelConstruction_Failure(node, status.get());
  return nullptr;
}

void Destroy(void *node) { delete static_cast<Node *>(node); }

}  // namespace

void RegisterCallKernel() {
  // The forward pass of a gradient has outputs of other types, and so keeps the stock kernel.
  std::string constraints =
      StringConstraint("config_proto", kSelector) + TypeConstraint("Tout", {TF_FLOAT});
  Register({"KpgemmCall", "PartitionedCall", "CPU", constraints, 100, Create, Compute, Destroy});
}

}  // namespace kpgemm
