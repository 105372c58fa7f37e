#include "bindings/tensorflow/plugin.h"

#include <dlfcn.h>

#include "base/flags.h"
#include "bindings/tensorflow/host.h"

namespace kpgemm {
namespace {

// A program may load a copy of its own beside the installed one, and two kernels of one priority
// are an error. A lookup by soname finds the copy that was loaded first.
bool IsFirstCopy() {
  Dl_info self{};
  return dladdr(&tf, &self) && dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD) ==
                                   dlopen(KP_PLUGIN_SONAME, RTLD_LAZY | RTLD_NOLOAD);
}

__attribute__((constructor)) void Load() {
  if (!kp_routing_enabled() || !IsFirstCopy()) return;
  if (const char *missing = FindHost()) {
    Warn(std::string("tagged products will run on stock ops: this TensorFlow has no ") + missing);
    return;
  }
  RegisterCallKernel();
  if (auto reason = LoadXlaExtension()) RegisterXlaWarning(*reason);
}

}  // namespace
}  // namespace kpgemm
