// The entry points that give TensorRT the library's plugin creators. TensorRT's loadLibrary asks
// for them; when the library is loaded in any other way, it registers them itself.
#include <dlfcn.h>
#include <execinfo.h>

#include "core/registry.h"
#include "tensorrt/creator.h"
#include "tensorrt/early_load.h"
#include "tensorrt/v2/creator.h"

namespace opgraft::tensorrt {
namespace {

// Never destroyed: a registry may outlive this library's destructors.
template <class AnyCreator>
const std::vector<void*>& creators() {
  static const std::vector<void*>* const all = [] {
    const OpgraftLibrary& library = own_library();
    if (library.error) fail(library.error);
    auto list = std::make_unique<std::vector<void*>>();
    for (int i = 0; i < library.num_ops; ++i) list->push_back(new AnyCreator(*library.ops[i]));
    return list.release();
  }();
  return *all;
}

template <class AnyCreator>
void* const* export_creators(int32_t& count) {
  const auto* all =
      logged<const std::vector<void*>*>(nullptr, [] { return &creators<AnyCreator>(); });
  count = all ? int32_t(all->size()) : 0;
  return all ? all->data() : nullptr;
}

const char* own_path() { return library_of(reinterpret_cast<const void*>(&library_of)); }

std::vector<const char*> calling_libraries() {
  std::array<void*, 64> frames{};
  std::vector<const char*> libraries(backtrace(frames.data(), int(frames.size())));
  std::transform(frames.begin(), frames.begin() + libraries.size(), libraries.begin(), library_of);
  return libraries;
}

bool is_from_opgraft(const void* creator) {
  const void* vtable = *static_cast<const void* const*>(creator);
  void* library = dlopen(library_of(vtable), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  const bool exports_ops = dlsym(library, "opgraft_library") != nullptr;
  dlclose(library);
  return exports_ops;
}

// The most recently loaded build of an op replaces an earlier one, as it does in PyTorch. A
// third-party plugin with the same name is never replaced.
void register_creator(const Runtime& runtime, void* creator) {
  const Identity ours = runtime.identify(creator).value_or(Identity{});
  for (void* other : runtime.creators()) {
    if (other == creator) return;
    if (runtime.identify(other) == ours && is_from_opgraft(other)) runtime.remove(other);
  }
  if (!runtime.add(creator, ours.name_space.c_str())) {
    log_error(concat(ours.name, ": another plugin has this name already").c_str());
  }
}

int32_t register_all() {
  const std::vector<Runtime> runtimes = Runtime::all_loaded();
  // The registry will point into this library, so it must never be unloaded.
  if (!runtimes.empty()) dlopen(own_path(), RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
  for (const Runtime& runtime : runtimes) {
    for (void* creator : runtime.takes_v2() ? creators<v2::Creator>() : creators<Creator>()) {
      register_creator(runtime, creator);
    }
  }
  return int32_t(runtimes.size());
}

// Does nothing if TensorRT is the one loading this library, because loadLibrary rejects a library
// whose creators are already registered.
__attribute__((constructor(300))) void register_on_load() {
  logged(0, [] {
    const std::vector<const char*> callers = calling_libraries();
    if (std::any_of(callers.begin(), callers.end(), Runtime::is_library)) return 0;
    if (is_loaded_as_plugin(own_path(), callers)) load_tensorrt_early();
    return register_all();
  });
}

}  // namespace
}  // namespace opgraft::tensorrt

#pragma GCC visibility push(default)
extern "C" {

// NOLINTBEGIN(readability-identifier-naming): named by TensorRT.
void setLoggerFinder(void* finder) { opgraft::tensorrt::set_logger_finder(finder); }

void* const* getCreators(int32_t& count) {
  return opgraft::tensorrt::export_creators<opgraft::tensorrt::Creator>(count);
}

// TensorRT 8.6 calls this. An early TensorRT 10 may call it too, and must get nothing, because it
// would assume its own layout for these creators.
void* const* getPluginCreators(int32_t& count) {
  using namespace opgraft::tensorrt;
  count = 0;
  const bool is_for_8 = logged(false, [] {
    const std::optional<Runtime> host = finder_host();
    return !host || host->takes_v2();
  });
  return is_for_8 ? export_creators<v2::Creator>(count) : nullptr;
}
// NOLINTEND(readability-identifier-naming)

// In a program that links several op libraries, this symbol resolves to the first one, so each
// library forwards the call to the next.
int32_t opgraft_register_plugins() {
  if (void* next = dlsym(RTLD_NEXT, "opgraft_register_plugins")) {
    reinterpret_cast<decltype(&opgraft_register_plugins)>(next)();
  }
  return opgraft::tensorrt::logged(0, opgraft::tensorrt::register_all);
}
}
#pragma GCC visibility pop
