// A proxy between TensorRT-RTX's ONNX parser and an op library. It lets the real creator make each
// plugin, prints the state that the plugin would save, and returns null to the parser, because
// TensorRT-RTX aborts on a plugin layer.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <vector>

#include "tensorrt/declarations.h"

using namespace nvinfer1;

namespace {

class Probe final : public IPluginCreatorV3One {
 public:
  explicit Probe(IPluginCreatorInterface* real) : real_(static_cast<IPluginCreatorV3One*>(real)) {}

  IPluginV3* createPlugin(const char* name, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    const std::unique_ptr<IPluginV3> plugin(real_->createPlugin(name, fields, phase));
    if (!plugin) return nullptr;
    auto* runner = static_cast<IPluginV3OneRuntime*>(
        plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
    const PluginField& saved = runner->getFieldsToSerialize()->fields[0];
    std::printf("saved ");
    for (int i = 0; i < saved.length; ++i)
      std::printf("%02x", static_cast<const unsigned char*>(saved.data)[i]);
    std::printf("\n");
    return nullptr;
  }
  const PluginFieldCollection* getFieldNames() noexcept override { return real_->getFieldNames(); }
  const char* getPluginName() const noexcept override { return real_->getPluginName(); }
  const char* getPluginVersion() const noexcept override { return real_->getPluginVersion(); }
  const char* getPluginNamespace() const noexcept override { return real_->getPluginNamespace(); }

 private:
  IPluginCreatorV3One* real_;
};

void* entry_point(const char* name) {
  const char* path = std::getenv("PROBED_LIBRARY");
  return dlsym(dlopen(path ? path : "", RTLD_NOW), name);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): named by TensorRT.
extern "C" void setLoggerFinder(void* finder) {
  reinterpret_cast<decltype(&setLoggerFinder)>(entry_point("setLoggerFinder"))(finder);
}

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
  auto* const* real = reinterpret_cast<decltype(&getCreators)>(entry_point("getCreators"))(count);
  static std::deque<Probe> probes;
  static std::vector<IPluginCreatorInterface*> pointers;
  pointers.clear();
  for (int i = 0; i < count; ++i) pointers.push_back(&probes.emplace_back(real[i]));
  return pointers.data();
}
// NOLINTEND(readability-identifier-naming)
