// Asks a plugin what TensorRT's builder asks, and keeps the answers.
#pragma once

#include "host/expressions.h"
#include "host/plugin.h"

namespace opgraft::host {

// An input over one optimisation profile.
struct Input {
  int32_t dtype = OPGRAFT_FLOAT32;
  Extents min, opt, max;  // For a size input, its values.
  bool channels_last = false;
  bool is_size = false;
};

class Blueprint {
 public:
  Blueprint(const Plugin& plugin, std::vector<Input> inputs);

  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<int32_t>& tactics() const { return tactics_; }
  size_t workspace_size() const { return workspace_size_; }
  // The input that an output shares its memory with, among those on the device, or -1.
  int aliased_input(size_t output) const { return aliases_[output]; }
  // The output that holds an extent of this one, or -1.
  int counter_of(size_t output, int axis) const { return own(*outputs_[output].d[axis]).counter(); }

  // The device inputs and then the outputs, for extents within the profile. A data-dependent
  // extent is at its bound.
  std::vector<nv::PluginTensorDesc> describe(const std::vector<Extents>& extents) const;
  int num_device_inputs() const { return num_device_inputs_; }

 private:
  void ask_types(const nv::IPluginV3OneBuild& builder);
  void ask_shapes(nv::IPluginV3OneBuild& builder);
  void agree_on_formats(nv::IPluginV3OneBuild& builder);
  void ask_tactics(nv::IPluginV3OneBuild& builder);
  std::vector<Extents> at(Extents Input::* point) const;

  std::vector<Input> inputs_;
  int num_device_inputs_ = 0;
  ExpressionBuilder expressions_;
  std::vector<nv::DimsExprs> device_inputs_;
  std::vector<nv::DimsExprs> outputs_;
  std::vector<nv::DynamicPluginTensorDesc> descs_;  // Device inputs, then outputs.
  std::vector<int32_t> tactics_;
  std::vector<int> aliases_;
  size_t workspace_size_ = 0;
};

}  // namespace opgraft::host
