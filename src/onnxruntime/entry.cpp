// The entry point that ONNX Runtime calls when it loads an op library.
#include <dlfcn.h>

#include "core/registry.h"
#include "onnxruntime/registration.h"

// NOLINTNEXTLINE(readability-identifier-naming): named by ONNX Runtime.
extern "C" __attribute__((visibility("default"))) opgraft::ort::Status* RegisterCustomOps(
    opgraft::ort::SessionOptions* options, const opgraft::ort::ApiBase* base) {
  // Destroying the session options unloads the library even if a session still uses it, so pin it.
  const OpgraftLibrary* library = &opgraft::own_library();
  if (Dl_info self{}; dladdr(reinterpret_cast<void*>(&opgraft::ort::register_ops), &self)) {
    dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  }
  return opgraft::ort::register_ops(options, base, library->ops, library->num_ops, library->error);
}
