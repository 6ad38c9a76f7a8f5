// A plugin's build configuration: its output types and shapes, formats, tactics and workspace size.
#pragma once

#include "host/expressions.h"
#include "host/plugin.h"

namespace opgraft::host {

// An input's type, layout and range of shapes in one optimisation profile.
struct Input {
  int32_t dtype = OPGRAFT_FLOAT32;
  Extents min, opt, max;  // For a size input, its values.
  bool channels_last = false;
  bool is_size = false;
};

// Makes the calls on a plugin that TensorRT's builder makes, and stores the results.
class BuildConfig {
 public:
  BuildConfig(const Plugin& plugin, std::vector<Input> inputs);

  const std::vector<Input>& inputs() const { return inputs_; }
  const std::vector<int32_t>& tactics() const { return tactics_; }
  size_t workspace_size() const { return workspace_size_; }
  // The index, among the device inputs, of the input that this output aliases, or -1.
  int aliased_input(size_t output) const { return aliases_[output]; }
  // If this extent depends on the data, the index of the output that holds it. Otherwise -1.
  int counter_of(size_t output, int axis) const {
    return as_expression(*outputs_[output].d[axis]).counter();
  }

  // Describes the device inputs and then the outputs, for input extents within the profile. A
  // data-dependent extent is set to its upper bound.
  std::vector<nv::PluginTensorDesc> tensor_descs(const std::vector<Extents>& extents) const;
  int num_device_inputs() const { return num_device_inputs_; }

 private:
  void query_output_types(const nv::IPluginV3OneBuild& builder);
  void query_output_shapes(nv::IPluginV3OneBuild& builder);
  void negotiate_formats(nv::IPluginV3OneBuild& builder);
  void query_tactics(nv::IPluginV3OneBuild& builder);
  std::vector<Extents> extents_at(Extents Input::* point) const;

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

using Blueprint = BuildConfig;  // An alias, for compatibility.

}  // namespace opgraft::host
