#include "bindings/tensorflow/host.h"

#include <dlfcn.h>

#include <cstdio>

namespace kpgemm {
namespace {

template <typename Function>
bool Find(void *library, const char *name, Function *&function) {
  function = reinterpret_cast<Function *>(dlsym(library, name));
  return function != nullptr;
}

// A length-delimited protobuf field of under 128 bytes.
std::string Field(int number, const std::string &bytes) {
  return std::string{static_cast<char>((number * 8) + 2), static_cast<char>(bytes.size())} + bytes;
}

// KernelDef.constraint {name, allowed_values {list}}
std::string Constraint(const std::string &attr, const std::string &list) {
  return Field(3, Field(1, attr) + Field(2, Field(1, list)));
}

}  // namespace

Host tf;

const char *FindHost() {
  const char *framework_name = "libtensorflow_framework.so.2";
  void *framework = dlopen(framework_name, RTLD_LAZY | RTLD_NOLOAD);
  if (!framework) return framework_name;
#define KP_TF(name, signature) \
  if (!Find(framework, #name, tf.name)) return #name;
#include "bindings/tensorflow/c_api.inc"
#undef KP_TF
  Find(framework,
       "_ZNK10tensorflow15OpKernelContext12eigen_deviceIN5Eigen16ThreadPoolDeviceEEERKT_v",
       tf.eigen_device);
  Find(framework, "_ZNK10tensorflow15OpKernelContext5inputEi", tf.input);
  Find(framework, "_ZN10tensorflow15OpKernelContext10set_outputEiRKNS_6TensorE", tf.set_output);
  if (void *cc = dlopen("libtensorflow_cc.so.2", RTLD_LAZY | RTLD_NOLOAD)) {
    Find(cc, "TF_Version", tf.version);
  }
  return nullptr;
}

std::optional<std::string> StringAttr(TF_OpKernelConstruction *node, const char *name) {
  Status status = NewStatus();
  int32_t list_size = 0, length = 0;
  tf.TF_OpKernelConstruction_GetAttrSize(node, name, &list_size, &length, status.get());
  if (!Ok(status) || length < 0) return std::nullopt;
  std::string value(length, '\0');
  tf.TF_OpKernelConstruction_GetAttrString(node, name, value.data(), value.size(), status.get());
  if (!Ok(status)) return std::nullopt;
  return value;
}

std::string StringConstraint(const std::string &attr, const std::string &value) {
  return Constraint(attr, Field(2, value));
}

std::string TypeConstraint(const std::string &attr, const std::vector<int> &types) {
  return Constraint(attr, Field(6, std::string(types.begin(), types.end())));
}

void Register(const Kernel &kernel) {
  constexpr char kPriorityField = 6 * 8;
  // TensorFlow takes this as a C string, so it may hold no zero byte.
  std::string definition = Field(1, kernel.op) + Field(2, kernel.device) + kernel.constraints +
                           kPriorityField + kernel.priority;
  Status status = NewStatus();
  TF_KernelBuilder *builder = tf.TF_NewKernelBuilder(kernel.op, kernel.device, kernel.create,
                                                     kernel.compute, kernel.destroy);
  tf.TF_RegisterKernelBuilderWithKernelDef(definition.c_str(), kernel.name, builder, status.get());
  if (!Ok(status)) Warn(std::string("TensorFlow refused the kernel ") + kernel.name);
}

void Warn(const std::string &message) {
  (void)std::fprintf(stderr, "kpgemm: warning: %s\n", message.c_str());
}

}  // namespace kpgemm
