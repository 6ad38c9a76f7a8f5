// Detects a library that is loaded before TensorRT, and finds and loads TensorRT for it.
#include "tensorrt/early_load.h"

#include <dlfcn.h>
#include <glob.h>
#include <sys/auxv.h>

#include <cstdlib>
#include <string>

#include "tensorrt/runtime.h"

namespace opgraft::tensorrt {
namespace {

bool load(const char* path) { return dlopen(path, RTLD_LAZY | RTLD_LOCAL) != nullptr; }

// pip installs TensorRT outside the loader's search path, so look in the site-packages of the
// running interpreter.
bool load_from_site_packages() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel passes this pointer as a number.
  const std::string program = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  std::string pattern;
  for (const char c : program.substr(0, program.rfind('/') + 1)) pattern += {'\\', c};
  pattern += "../lib/python3*/site-packages/tensorrt*/libnvinfer*.so.*";
  glob_t found{};
  bool any = false;
  if (glob(pattern.c_str(), 0, nullptr, &found) == 0) {
    for (size_t i = 0; i < found.gl_pathc; ++i) {
      any |= Runtime::is_library(found.gl_pathv[i]) && load(found.gl_pathv[i]);
    }
  }
  globfree(&found);
  return any;
}

bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

}  // namespace

bool is_loaded_as_plugin(std::string_view own_path, const std::vector<const char*>& callers) {
  const char* preloaded = std::getenv("LD_PRELOAD");
  if (preloaded && std::string(preloaded).find(file_name(own_path)) != std::string::npos) {
    return true;
  }
  for (const char* caller : callers) {
    const std::string_view name = file_name(caller);
    const bool is_loader =
        starts_with(name, "ld-") || starts_with(name, "libc.") || starts_with(name, "libdl.");
    if (is_loader || caller == own_path) continue;
    // Some builds of Python link ctypes statically into the interpreter.
    return starts_with(name, "_ctypes") || starts_with(name, "python") ||
           starts_with(name, "libpython");
  }
  return false;
}

void load_tensorrt_early() {
  if (!Runtime::all_loaded().empty()) return;
  if (const char* chosen = std::getenv("OPGRAFT_TENSORRT_LIBRARY")) {
    if (!load(chosen)) fail("OPGRAFT_TENSORRT_LIBRARY: ", dlerror());
  } else if (!load_from_site_packages()) {
    for (const char* name : {"libnvinfer.so.11", "libnvinfer.so.10", "libnvinfer_lean.so.11",
                             "libnvinfer_lean.so.10", "libnvinfer.so.8"}) {
      load(name);
    }
  }
}

}  // namespace opgraft::tensorrt
