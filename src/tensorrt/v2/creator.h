// The creator of an op's plugins for TensorRT 8.
#pragma once

#include "tensorrt/creator.h"
#include "tensorrt/v2/plugin.h"

namespace opgraft::tensorrt::v2 {

class Creator final : public nv8::IPluginCreator {
 public:
  explicit Creator(const OpgraftOp& op);

  int32_t getTensorRTVersion() const noexcept override { return host_version(); }
  const char* getPluginName() const noexcept override { return v3_.getPluginName(); }
  const char* getPluginVersion() const noexcept override { return v3_.getPluginVersion(); }
  const char* getPluginNamespace() const noexcept override { return v3_.getPluginNamespace(); }
  const nv::PluginFieldCollection* getFieldNames() noexcept override { return &collection_; }
  nv8::IPluginV2DynamicExt* createPlugin(const char* name,
                                         const nv::PluginFieldCollection* fields) noexcept override;
  nv8::IPluginV2DynamicExt* deserializePlugin(const char* name, const void* bytes,
                                              size_t size) noexcept override;

 private:
  const OpgraftOp* op_;
  tensorrt::Creator v3_;
  std::vector<nv::PluginField> fields_;
  nv::PluginFieldCollection collection_{};
};

}  // namespace opgraft::tensorrt::v2
