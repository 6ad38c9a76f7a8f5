// The plugin host: takes one V3 plugin through creation, serialization and enqueue, in the order
// that TensorRT does. It is a test driver, and does not build an engine.
#pragma once

#include "host/build_config.h"

namespace opgraft::host {

// A plugin attached to one execution context.
class Context {
 public:
  Context(const Plugin& plugin, std::shared_ptr<const BuildConfig> build_config,
          int32_t tactic = 0);

  const BuildConfig& build_config() const { return *build_config_; }
  const Blueprint& blueprint() const { return build_config(); }  // An alias, for compatibility.

  // Sets each input's extents, or a size input's values. Returns the outputs, with null data.
  std::vector<OpgraftTensor> reshape(const std::vector<Extents>& extents);
  // `inputs` has the addresses of the device inputs only, without the size inputs.
  void enqueue(const std::vector<const void*>& inputs, const std::vector<void*>& outputs,
               void* workspace, void* stream);

  // Deletes the plugin, and returns the number of allocations that it has not freed.
  size_t close();

 private:
  std::shared_ptr<const BuildConfig> build_config_;
  int32_t tactic_;
  std::unique_ptr<Resources> resources_;
  std::optional<Plugin> plugin_;
  std::vector<nv::PluginTensorDesc> descs_;
  // The input addresses at the last call of onShapeChange.
  std::optional<std::vector<const void*>> last_inputs_;
};

// A plugin as an engine holds it: built, serialized, deleted, and created again from the saved
// fields.
class Layer {
 public:
  Layer(const Creator& creator, const Fields& fields, const std::vector<Input>& inputs);

  const BuildConfig& build_config() const { return *build_config_; }
  const Blueprint& blueprint() const { return build_config(); }  // An alias, for compatibility.
  const Fields& saved_fields() const { return saved_; }
  Context attach(int32_t tactic = 0) const { return {*reloaded_, build_config_, tactic}; }

 private:
  std::shared_ptr<const BuildConfig> build_config_;
  Fields saved_;
  std::unique_ptr<Plugin> reloaded_;
};

}  // namespace opgraft::host
