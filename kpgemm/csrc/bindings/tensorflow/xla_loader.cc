// Finds the XLA extension, which fits one build of TensorFlow and one version of its own sources.
#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <vector>

#include "bindings/tensorflow/host.h"
#include "bindings/tensorflow/plugin.h"
#include "bindings/xla/interface.h"

namespace kpgemm {
namespace {

std::string LibraryHolding(const void *address) {
  Dl_info library{};
  return dladdr(address, &library) ? library.dli_fname : "";
}

// The library's size tells apart builds of one version, such as tensorflow and tensorflow-cpu.
std::string ExtensionName() {
  struct stat library{};
  stat(LibraryHolding(reinterpret_cast<void *>(tf.version)).c_str(), &library);
  return std::string("libkpgemm_xla-") + tf.version() + "-" + std::to_string(library.st_size) +
         "-" KP_XLA_STAMP ".so";
}

std::string Setting(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

std::vector<std::string> Folders() {
  if (std::string chosen = Setting("KPGEMM_XLA_DIR"); !chosen.empty()) return {chosen};
  std::string plugin = LibraryHolding(&tf);
  std::vector<std::string> folders{plugin.substr(0, plugin.rfind('/'))};
  // Code is loaded from here, so a relative path, which would follow the working folder, is no use.
  for (const std::string &cache : {Setting("XDG_CACHE_HOME"), Setting("HOME") + "/.cache"}) {
    if (cache[0] == '/') {
      folders.push_back(cache + "/kpgemm");
      break;
    }
  }
  return folders;
}

std::optional<std::string> Load(const std::string &path) {
  static constexpr Core kCore{kp_op_parse, kp_op_plan, kp_op_run};
  void *extension = dlopen(path.c_str(), RTLD_NOW);
  void *entry = extension ? dlsym(extension, "kpgemm_xla_register") : nullptr;
  if (!entry) return dlerror();
  if (reinterpret_cast<decltype(kpgemm_xla_register) *>(entry)(&kCore)) return std::nullopt;
  return "XLA refused " + path;
}

// Earlier wheels lack XLA's FFI, or headers that the extension needs.
bool Supported() { return tf.version && strverscmp(tf.version(), "2.20") >= 0; }

}  // namespace

std::optional<std::string> LoadXlaExtension() {
  if (!Supported()) {
    return "`annc-opt build-xla` needs TensorFlow 2.20 or later; upgrade, or serve without XLA";
  }
  std::string reason = std::string("the extension is not built for TensorFlow ") + tf.version() +
                       " and this version of annc-opt";
  for (const std::string &folder : Folders()) {
    std::string path = folder + "/" + ExtensionName();
    if (access(path.c_str(), F_OK) != 0) continue;
    std::optional<std::string> failure = Load(path);
    if (!failure) return std::nullopt;
    reason = *failure;
  }
  return reason + "; run `annc-opt build-xla`";
}

}  // namespace kpgemm

// For `annc-opt build-xla`: the place that the plugin tries `index`th, or null past the last.
extern "C" KP_API const char *kpgemm_xla_path(size_t index) {
  using namespace kpgemm;
  thread_local std::string path;
  if (FindHost() || !Supported() || index >= Folders().size()) return nullptr;
  path = Folders()[index] + "/" + ExtensionName();
  return path.c_str();
}
