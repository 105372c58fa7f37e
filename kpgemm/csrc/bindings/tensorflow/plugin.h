// The steps of loading the plugin. Each needs FindHost to have succeeded.
#ifndef KPGEMM_BINDINGS_TENSORFLOW_PLUGIN_H
#define KPGEMM_BINDINGS_TENSORFLOW_PLUGIN_H

#include <optional>
#include <string>

namespace kpgemm {

// Takes over the PartitionedCall nodes that annc-opt wrote.
void RegisterCallKernel();

// Returns why the extension is not in use, with the remedy, or nothing once it is loaded.
std::optional<std::string> LoadXlaExtension();

// Warns, with this reason, the first time that XLA compiles a tagged op's stock body.
void RegisterXlaWarning(const std::string &reason);

}  // namespace kpgemm

#endif
