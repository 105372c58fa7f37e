// The kernel that runs a tagged PartitionedCall in TensorFlow's own executor.
#include <algorithm>

#include "bindings/tensorflow/host.h"
#include "bindings/tensorflow/lend.h"
#include "bindings/tensorflow/plugin.h"
#include "core/op.h"

namespace kpgemm {
namespace {

// ConfigProto{experimental{session_metadata{name: "kpgemm.v1"}}}: SELECTOR in call.py.
constexpr char kSelector[] = "\x82\x01\x0d\x5a\x0b\x0a\x09kpgemm.v1";
constexpr int kMaxInputs = 5;

struct DeleteTensor {
  void operator()(TF_Tensor *tensor) const { tf.TF_DeleteTensor(tensor); }
};
using Tensor = std::unique_ptr<TF_Tensor, DeleteTensor>;

void Reject(const Status &status, const char *reason) {
  tf.TF_SetStatus(status.get(), TF_INVALID_ARGUMENT, (std::string("kpgemm: ") + reason).c_str());
}

kp_dtype ElementType(const TF_Tensor *tensor) {
  switch (tf.TF_TensorType(tensor)) {
    case TF_FLOAT:
      return KP_FLOAT32;
    case TF_HALF:
      return KP_FLOAT16;
    case TF_BFLOAT16:
      return KP_BFLOAT16;
    default:
      return KP_OTHER_TYPE;
  }
}

// A tensor with more axes than `dims` holds is refused by the core, from its rank alone.
kp_tensor View(const TF_Tensor *tensor, int64_t (&dims)[KP_MAX_RANK]) {
  int rank = tf.TF_NumDims(tensor);
  for (int axis = 0; axis < std::min<int>(rank, KP_MAX_RANK); axis++) {
    dims[axis] = tf.TF_Dim(tensor, axis);
  }
  return {ElementType(tensor), static_cast<size_t>(rank), dims, tf.TF_TensorData(tensor)};
}

void Run(const kp_op &op, TF_OpKernelContext *context, const Status &status) {
  int count = tf.TF_NumInputs(context);
  if (count > kMaxInputs || tf.TF_NumOutputs(context) > 1) {
    return Reject(status, "the tagged call has too many inputs or outputs");
  }
  Tensor held[kMaxInputs];
  int64_t dims[kMaxInputs][KP_MAX_RANK];
  kp_tensor inputs[kMaxInputs];
  for (int i = 0; i < count; i++) {
    TF_Tensor *tensor = nullptr;
    tf.TF_GetInput(context, i, &tensor, status.get());
    if (!Ok(status)) return;
    held[i].reset(tensor);
    inputs[i] = View(tensor, dims[i]);
  }

  kp_error error;
  kp_shape shape;
  if (!kp_op_output_shape(&op, inputs, count, &shape, &error)) return Reject(status, error.text);
  size_t bytes = sizeof(float);
  for (size_t axis = 0; axis < shape.rank; axis++) bytes *= shape.dims[axis];
  Tensor output(tf.TF_AllocateOutput(context, 0, TF_FLOAT, shape.dims, static_cast<int>(shape.rank),
                                     bytes, status.get()));
  if (!Ok(status)) return;

  EigenDevice device = tf.eigen_device ? *tf.eigen_device(context) : EigenDevice{nullptr, 1};
  LentPool pool(device.pool, device.threads);
  auto *y = static_cast<float *>(tf.TF_TensorData(output.get()));
  if (!kp_op_run(&op, inputs, count, y, pool.executor(), "tensorflow", &error)) {
    Reject(status, error.text);
  }
}

void Compute(void *op, TF_OpKernelContext *context) {
  // Grappler takes the output away from a call that only control edges depend on.
  if (tf.TF_NumOutputs(context) == 0) return;
  Status status = NewStatus();
  Run(*static_cast<const kp_op *>(op), context, status);
  if (!Ok(status)) tf.TF_OpKernelContext_Failure(context, status.get());
}

// The core would stop reading at a zero byte; an empty tag is one that it refuses.
const char *Text(const std::optional<std::string> &tag) {
  if (!tag) return nullptr;
  return tag->find('\0') == std::string::npos ? tag->c_str() : "";
}

void *Create(TF_OpKernelConstruction *node) {
  auto op = std::make_unique<kp_op>();
  kp_error error;
  if (kp_op_parse(Text(StringAttr(node, "_annc_rhs_format")),
                  Text(StringAttr(node, "_annc_lhs_format")), Text(StringAttr(node, "_annc_spec")),
                  op.get(), &error)) {
    return op.release();
  }
  Status status = NewStatus();
  Reject(status, error.text);
  tf.TF_OpKernelConstruction_Failure(node, status.get());
  return nullptr;
}

void Destroy(void *op) { delete static_cast<kp_op *>(op); }

}  // namespace

void RegisterCallKernel() {
  // The forward pass of a gradient has outputs of other types, and so keeps the stock kernel.
  std::string constraints =
      StringConstraint("config_proto", kSelector) + TypeConstraint("Tout", {TF_FLOAT});
  Register({"KpgemmCall", "PartitionedCall", "CPU", constraints, 100, Create, Compute, Destroy});
}

}  // namespace kpgemm
