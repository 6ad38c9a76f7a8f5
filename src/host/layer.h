// The plugin host: takes one V3 plugin from creation through serialization to enqueue, in
// TensorRT's order. It is a test driver, and builds no engine.
#pragma once

#include "host/blueprint.h"

namespace opgraft::host {

// A plugin attached to one execution context.
class Context {
 public:
  Context(const Plugin& plugin, std::shared_ptr<const Blueprint> blueprint, int32_t tactic = 0);

  const Blueprint& blueprint() const { return *blueprint_; }

  // Sets each input's extents, or a size input's values. Gives the outputs, without data.
  std::vector<OpgraftTensor> reshape(const std::vector<Extents>& extents);
  // Takes the addresses of the inputs that lie on the device.
  void enqueue(const std::vector<const void*>& inputs, const std::vector<void*>& outputs,
               void* workspace, void* stream);

  // Deletes the plugin, and gives the number of allocations that it has not returned.
  size_t close();

 private:
  std::shared_ptr<const Blueprint> blueprint_;
  int32_t tactic_;
  std::unique_ptr<Resources> resources_;
  std::optional<Plugin> plugin_;
  std::vector<nv::PluginTensorDesc> descs_;
  std::optional<std::vector<const void*>> announced_inputs_;
};

// What an engine holds of a plugin: it has been built, saved, deleted and made anew.
class Layer {
 public:
  Layer(const Creator& creator, const Fields& fields, const std::vector<Input>& inputs);

  const Blueprint& blueprint() const { return *blueprint_; }
  const Fields& saved_fields() const { return saved_; }
  Context attach(int32_t tactic = 0) const { return {*reloaded_, blueprint_, tactic}; }

 private:
  std::shared_ptr<const Blueprint> blueprint_;
  Fields saved_;
  std::unique_ptr<Plugin> reloaded_;
};

}  // namespace opgraft::host
