// TensorFlow as the plugin sees it. Every symbol is looked up at run time, so that one binary
// serves every release, and a missing function is a warning.
#ifndef KPGEMM_BINDINGS_TENSORFLOW_HOST_H
#define KPGEMM_BINDINGS_TENSORFLOW_HOST_H

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

struct TF_KernelBuilder;
struct TF_OpKernelConstruction;
struct TF_OpKernelContext;
struct TF_Status;
struct TF_Tensor;
struct TF_StringView {
  const char *data;
  size_t len;
};
enum TF_Code : int { TF_OK = 0, TF_INVALID_ARGUMENT = 3 };
enum TF_DataType : int { TF_FLOAT = 1 };  // base/types.h has the others

namespace kpgemm {

// The leading members of Eigen::ThreadPoolInterface and Eigen::ThreadPoolDevice.
struct EigenPool {
  virtual void Schedule(std::function<void()> closure) = 0;
};
struct EigenDevice {
  EigenPool *pool;
  int threads;
};

struct Host {
#define KP_TF(name, signature) std::add_pointer_t<signature> name;
#include "bindings/tensorflow/c_api.inc"
#undef KP_TF
  // Members of tensorflow::OpKernelContext that the C API does not offer. Any may be null.
  const EigenDevice *(*eigen_device)(TF_OpKernelContext *);
  const void *(*input)(TF_OpKernelContext *, int);
  void (*set_output)(TF_OpKernelContext *, int, const void *);
  // From libtensorflow_cc, which a server that is not Python may lack.
  const char *(*version)();
};

extern Host tf;

// Fills in `tf`. Returns the name of what this process lacks, or null.
const char *FindHost();

using Status = std::unique_ptr<TF_Status, void (*)(TF_Status *)>;
inline Status NewStatus() { return {tf.TF_NewStatus(), tf.TF_DeleteStatus}; }
inline bool Ok(const Status &status) { return tf.TF_GetCode(status.get()) == TF_OK; }

std::optional<std::string> StringAttr(TF_OpKernelConstruction *node, const char *name);

// Encoded pieces of a KernelDef.
std::string StringConstraint(const std::string &attr, const std::string &value);
std::string TypeConstraint(const std::string &attr, const std::vector<int> &types);

struct Kernel {
  const char *name, *op, *device;
  std::string constraints;
  char priority;  // TensorFlow's own kernels have 0
  void *(*create)(TF_OpKernelConstruction *);
  void (*compute)(void *, TF_OpKernelContext *);
  void (*destroy)(void *);
};

void Register(const Kernel &kernel);

// Prints one line to stderr.
void Warn(const std::string &message);

}  // namespace kpgemm

#endif
