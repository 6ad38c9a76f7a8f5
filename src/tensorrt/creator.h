// The IPluginCreatorV3One that creates the plugins of one op.
#pragma once

#include <string>
#include <vector>

#include "tensorrt/api.h"

namespace opgraft::tensorrt {

class Creator final : public nv::IPluginCreatorV3One {
 public:
  explicit Creator(const OpgraftOp& op);

  nv::IPluginV3* createPlugin(const char* name, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase phase) noexcept override;
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  const char* getPluginName() const noexcept override { return op_->name; }
  const char* getPluginVersion() const noexcept override { return version_.c_str(); }
  const char* getPluginNamespace() const noexcept override { return op_->domain; }

 private:
  const OpgraftOp* op_;
  std::string version_;
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_{};
};

}  // namespace opgraft::tensorrt
