#include "tensorrt/preload.h"

#include <dlfcn.h>
#include <glob.h>
#include <sys/auxv.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "tensorrt/runtime.h"

namespace opgraft::tensorrt {
namespace {

bool load(const char* path) { return dlopen(path, RTLD_LAZY | RTLD_LOCAL) != nullptr; }

// pip puts TensorRT where only Python looks: beside the interpreter that is starting.
bool load_from_site_packages() {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel passes this pointer as a number.
  const std::string program = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  std::string pattern;
  for (const char c : program.substr(0, program.rfind('/') + 1)) pattern += {'\\', c};
  pattern += "../lib/python3*/site-packages/tensorrt*_libs/libnvinfer*.so.*";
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

}  // namespace

void load_tensorrt_if_preloaded(const char* own_path) {
  std::string_view own_name = own_path;
  own_name.remove_prefix(own_name.rfind('/') + 1);
  const char* preloaded = std::getenv("LD_PRELOAD");
  if (!preloaded || std::string_view(preloaded).find(own_name) == std::string_view::npos) return;
  if (!Runtime::all_loaded().empty()) return;

  if (const char* chosen = std::getenv("OPGRAFT_TENSORRT_LIBRARY")) {
    if (!load(chosen)) fail("OPGRAFT_TENSORRT_LIBRARY: ", dlerror());
  } else if (!load_from_site_packages()) {
    for (const char* name : {"libnvinfer.so.11", "libnvinfer.so.10", "libnvinfer_lean.so.11",
                             "libnvinfer_lean.so.10"}) {
      load(name);
    }
  }
}

}  // namespace opgraft::tensorrt
