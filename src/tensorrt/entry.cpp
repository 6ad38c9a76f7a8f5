// How TensorRT comes to know the library's creators: by loadLibrary, or because the library
// enters them itself when it is loaded in any other way.
#include <dlfcn.h>
#include <execinfo.h>

#include <cstring>

#include "tensorrt/creator.h"
#include "tensorrt/early_load.h"
#include "tensorrt/plugin.h"

namespace opgraft::tensorrt {
namespace {

using Creators = std::vector<nv::IPluginCreatorInterface*>;

// Never destroyed: a registry may outlive this library's destructors.
const Creators& creators() {
  static const Creators* const all = [] {
    const OpgraftLibrary& library = *opgraft_library();
    if (library.error) fail(library.error);
    auto list = std::make_unique<Creators>();
    for (int i = 0; i < library.num_ops; ++i) list->push_back(new Creator(*library.ops[i]));
    return list.release();
  }();
  return *all;
}

const char* own_path() { return library_of(reinterpret_cast<const void*>(&library_of)); }

std::vector<const char*> calling_libraries() {
  std::array<void*, 64> frames{};
  std::vector<const char*> libraries(backtrace(frames.data(), int(frames.size())));
  std::transform(frames.begin(), frames.begin() + libraries.size(), libraries.begin(), library_of);
  return libraries;
}

bool has_same_name(const Creator& ours, nv::IPluginCreatorInterface& other) {
  if (std::strcmp(other.getInterfaceInfo().kind, ours.getInterfaceInfo().kind) != 0) return false;
  const auto& theirs = static_cast<nv::IPluginCreatorV3One&>(other);
  return std::strcmp(theirs.getPluginName(), ours.getPluginName()) == 0 &&
         std::strcmp(theirs.getPluginVersion(), ours.getPluginVersion()) == 0 &&
         std::strcmp(theirs.getPluginNamespace(), ours.getPluginNamespace()) == 0;
}

bool is_from_opgraft(const nv::IPluginCreatorInterface& creator) {
  const void* table = *reinterpret_cast<const void* const*>(&creator);
  void* library = dlopen(library_of(table), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  const bool exports_ops = dlsym(library, "opgraft_library") != nullptr;
  dlclose(library);
  return exports_ops;
}

// The newest build of an op takes the name, as it does in PyTorch. A stranger's plugin keeps it.
void enter(const Runtime& runtime, Creator& creator) {
  for (nv::IPluginCreatorInterface* other : runtime.creators()) {
    if (other == &creator) return;
    if (has_same_name(creator, *other) && is_from_opgraft(*other)) runtime.remove(*other);
  }
  if (!runtime.add(creator, creator.getPluginNamespace())) {
    log_error(concat(creator.getPluginName(), ": another plugin has this name already").c_str());
  }
}

int32_t enter_all() {
  const std::vector<Runtime> runtimes = Runtime::all_loaded();
  // The registry will point into this library, so it must never be unloaded.
  if (!runtimes.empty()) dlopen(own_path(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  for (const Runtime& runtime : runtimes) {
    for (nv::IPluginCreatorInterface* creator : creators())
      enter(runtime, static_cast<Creator&>(*creator));
  }
  return int32_t(runtimes.size());
}

// loadLibrary refuses a library whose creators are in the registry already.
__attribute__((constructor(300))) void announce() {
  logged(0, [] {
    const std::vector<const char*> callers = calling_libraries();
    if (std::any_of(callers.begin(), callers.end(), Runtime::is_library)) return 0;
    if (is_loaded_as_plugin(own_path(), callers)) load_tensorrt_early();
    return enter_all();
  });
}

}  // namespace
}  // namespace opgraft::tensorrt

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-identifier-naming): named by TensorRT.
void setLoggerFinder(void* finder) { opgraft::tensorrt::set_logger_finder(finder); }

nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  using namespace opgraft::tensorrt;
  const auto* all = logged<const Creators*>(nullptr, [] { return &creators(); });
  count = all ? int32_t(all->size()) : 0;
  return all ? all->data() : nullptr;
}
// NOLINTEND(readability-identifier-naming)

int32_t opgraft_register_plugins() {
  return opgraft::tensorrt::logged(0, opgraft::tensorrt::enter_all);
}
}
#pragma GCC visibility pop
