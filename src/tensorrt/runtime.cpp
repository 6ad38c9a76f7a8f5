// Version detection, registry access and logging for the TensorRT libraries in this process.
#include "tensorrt/runtime.h"

#include <dlfcn.h>
#include <link.h>

#include <atomic>
#include <cstdio>
#include <tuple>

#include "core/library.h"
#include "tensorrt/v2/declarations.h"

namespace opgraft::tensorrt {
namespace {

constexpr int32_t kVersion9 = 9000;
constexpr int32_t kVersion10 = 100000;
constexpr int32_t kVersion11 = 110000;
constexpr int32_t kVersion12 = 120000;
constexpr int32_t kRtxWithSlots11 = 10500;

std::atomic<void*> logger_finder{nullptr};

// dlsym(RTLD_DEFAULT) would miss a library that was loaded with RTLD_LOCAL.
void* find_symbol(const std::string& path, const char* name) {
  void* handle = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return nullptr;
  void* symbol = dlsym(handle, name);
  dlclose(handle);
  return symbol;
}

bool log_to_application(const char* message) {
  const auto log = [message](const Runtime& runtime, void* logger) {
    constexpr int32_t kError = 1;
    if (logger) call_slot<void>(logger, runtime.slots().log, kError, message);
    return logger != nullptr;
  };
  if (const std::optional<Runtime> host = finder_host()) {
    if (log(*host, call_slot<void*>(logger_finder, host->slots().find_logger))) return true;
  }
  for (const Runtime& runtime : Runtime::all_loaded()) {
    if (log(runtime, runtime.logger())) return true;
  }
  return false;
}

}  // namespace

bool operator==(const Identity& a, const Identity& b) {
  return std::tie(a.name, a.version, a.name_space) == std::tie(b.name, b.version, b.name_space);
}

const char* library_of(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
}

std::string_view file_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

Runtime::Runtime(const char* path) : path_(path) {
  if (void* get_version = find_symbol(path_, "getInferLibVersion")) {
    version_ = reinterpret_cast<int32_t (*)()>(get_version)();
  }
}

bool Runtime::is_library(const char* path) {
  std::string_view name = file_name(path);
  name = name.substr(0, name.find(".so"));
  return name == "libnvinfer" || name == "libnvinfer_lean" || name == "libtensorrt_rtx";
}

std::vector<Runtime> Runtime::all_loaded() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* found) {
        if (is_library(info->dlpi_name)) {
          static_cast<decltype(paths)*>(found)->emplace_back(info->dlpi_name);
        }
        return 0;
      },
      &paths);
  // Skip TensorRT-RTX, which aborts once a plugin is created. Without a registered plugin, it runs
  // the node's ONNX function body instead.
  std::vector<Runtime> runtimes;
  for (const std::string& path : paths) {
    const Runtime runtime(path.c_str());
    const bool takes_v3 = runtime.version_ >= kVersion10 && runtime.version_ < kVersion12;
    if (takes_v3 || runtime.takes_v2()) runtimes.push_back(runtime);
  }
  return runtimes;
}

Runtime Runtime::containing(const void* address) {
  const char* path = library_of(address);
  return Runtime(*path ? path : "?");  // An empty name would open the program itself.
}

bool Runtime::takes_v2() const { return version_ >= kVersion85 && version_ < kVersion9; }

const Slots& Runtime::slots() const {
  if (takes_v2()) return version_ == kVersion86 ? kSlots860 : kSlots8;
  const bool is_new_rtx = version_ >= kRtxWithSlots11 && version_ < kVersion10;
  return version_ >= kVersion11 || is_new_rtx ? kSlots11 : kSlots10;
}

void* Runtime::call(const char* function) const {
  void* symbol = find_symbol(path_, function);
  if (!symbol) fail(path_, " does not export ", function);
  return reinterpret_cast<void* (*)()>(symbol)();
}

void* Runtime::logger() const { return call("getLogger"); }

std::vector<void*> Runtime::creators() const {
  int32_t count = 0;
  void* const* first =
      call_slot<void* const*>(call("getPluginRegistry"), slots().get_all_creators, &count);
  return {first, first + count};
}

std::optional<Identity> Runtime::identify(void* creator) const {
  if (takes_v2()) return identity_of(*static_cast<nvinfer8::IPluginCreator*>(creator));
  auto& versioned = *static_cast<nv::IPluginCreatorInterface*>(creator);
  const std::string kind = text_or_empty(versioned.getInterfaceInfo().kind);
  if (kind == kCreatorV3) return identity_of(static_cast<nv::IPluginCreatorV3One&>(versioned));
  if (kind != "PLUGIN CREATOR_V1") return std::nullopt;
  const auto text = [&](int slot) { return text_or_empty(call_slot<const char*>(creator, slot)); };
  return Identity{text(4), text(5), text(10)};
}

bool Runtime::load_library(const std::string& path) const {
  if (version_ >= kVersion86 &&
      call_slot<void*>(call("getPluginRegistry"), slots().load_library, path.c_str())) {
    return true;
  }
  if (!takes_v2()) return false;
  // Most plugin libraries for TensorRT 8 register their plugins when they are loaded. An op library
  // may have been loaded earlier, so ask it to register explicitly.
  const std::vector<void*> before = creators();
  if (void* register_plugins = dlsym(open_shared_library(path), "opgraft_register_plugins")) {
    reinterpret_cast<decltype(&opgraft_register_plugins)>(register_plugins)();
  }
  return creators() != before;
}

bool Runtime::add(void* creator, const char* name_space) const {
  return call_slot<bool>(call("getPluginRegistry"), slots().register_creator, creator, name_space);
}

void Runtime::remove(void* creator) const {
  call_slot<bool>(call("getPluginRegistry"), slots().deregister_creator, creator);
}

void set_logger_finder(void* finder) { logger_finder = finder; }

std::optional<Runtime> finder_host() {
  void* finder = logger_finder;
  return finder ? std::optional(Runtime::containing(*static_cast<void**>(finder))) : std::nullopt;
}

void log_error(const char* message) noexcept {
  bool is_logged = false;
  try {
    is_logged = log_to_application(message);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "opgraft: %s\n", error.what());
  }
  if (!is_logged) std::fprintf(stderr, "opgraft: %s\n", message);
}

}  // namespace opgraft::tensorrt
