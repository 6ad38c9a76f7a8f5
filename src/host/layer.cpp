// Builds, reloads and runs a plugin with the sequence of calls that TensorRT makes.
#include "host/layer.h"

namespace opgraft::host {

Context::Context(const Plugin& plugin, std::shared_ptr<const BuildConfig> build_config,
                 int32_t tactic)
    : build_config_(std::move(build_config)),
      tactic_(tactic),
      resources_(std::make_unique<Resources>()),
      plugin_(plugin.attach(*resources_)) {}

std::vector<OpgraftTensor> Context::reshape(const std::vector<Extents>& extents) {
  descs_ = build_config_->tensor_descs(extents);
  last_inputs_.reset();
  std::vector<OpgraftTensor> outputs;
  for (size_t i = build_config_->num_device_inputs(); i < descs_.size(); ++i) {
    const nv::PluginTensorDesc& desc = descs_[i];
    const bool is_linear = desc.format == nv::TensorFormat::kLINEAR;
    outputs.push_back(make_tensor(nullptr, tensorrt::to_dtype(desc.type), desc.dims.d,
                                  desc.dims.nbDims,
                                  is_linear ? OPGRAFT_CONTIGUOUS : OPGRAFT_CHANNELS_LAST));
  }
  return outputs;
}

void Context::enqueue(const std::vector<const void*>& inputs, const std::vector<void*>& outputs,
                      void* workspace, void* stream) {
  if (!plugin_ || int(inputs.size()) != build_config_->num_device_inputs() ||
      inputs.size() + outputs.size() != descs_.size()) {
    fail("enqueue must follow reshape, with an address for each device input and each output");
  }
  nv::IPluginV3OneRuntime& runtime = plugin_->runtime();
  const nv::PluginTensorDesc* in = descs_.data();
  const nv::PluginTensorDesc* out = in + inputs.size();
  if (last_inputs_ != inputs) {
    expect(runtime.onShapeChange(in, int32_t(inputs.size()), out, int32_t(outputs.size())) == 0,
           "onShapeChange");
    last_inputs_ = inputs;
  }
  expect(runtime.setTactic(tactic_) == 0, "setTactic");
  expect(runtime.enqueue(in, out, inputs.data(), outputs.data(), workspace,
                         static_cast<CUstream_st*>(stream)) == 0,
         "enqueue");
}

size_t Context::close() {
  plugin_.reset();
  return resources_->live_allocations();
}

Layer::Layer(const Creator& creator, const Fields& fields, const std::vector<Input>& inputs) {
  {
    const Plugin built = creator.create(fields, nv::TensorRTPhase::kBUILD).clone();
    build_config_ = std::make_shared<BuildConfig>(built, inputs);
    saved_ = built.clone().saved_fields();
  }
  reloaded_ = std::make_unique<Plugin>(creator.create(saved_, nv::TensorRTPhase::kRUNTIME));
}

}  // namespace opgraft::host
