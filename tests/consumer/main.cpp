// Exits with 0 if TensorRT's registry has the plugin of a library that nothing here calls.
#include <opgraft/link.h>

#ifndef GET_CREATOR_SLOT
#define GET_CREATOR_SLOT 10  // In TensorRT 11's IPluginRegistry.
#endif

OPGRAFT_KEEP_LIBRARY(gamma);
extern "C" void* getPluginRegistry();  // NOLINT(readability-identifier-naming)

int main() {
  using GetCreator = void* (*)(void*, const char*, const char*, const char*);
  void* registry = getPluginRegistry();
  const GetCreator get_creator = (*static_cast<GetCreator**>(registry))[GET_CREATOR_SLOT];
  return get_creator(registry, "gamma", "1", "demo") != nullptr ? 0 : 1;
}
