// Any op as an IPluginV2DynamicExt, for TensorRT 8. Every question goes to the op's V3 plugin.
//
// Three things that V2 lacks arrive in another form, which `opgraft prepare` writes:
//   a size input [a, b]       an empty tensor of shape [0, a, b]
//   an int64 tensor           int32 with a last axis of 2: the low word, then the high word
//   a data-dependent extent   an output that is padded to its bound
#pragma once

#include "tensorrt/plugin.h"
#include "tensorrt/saved_state.h"
#include "tensorrt/v2/translation.h"

namespace opgraft::tensorrt::v2 {

// As the TensorRT 8 in this process numbers itself.
int32_t host_version();

class Plugin final : public nv8::IPluginV2DynamicExt {
 public:
  using Desc = nv8::PluginTensorDesc;
  using DynamicDesc = nv8::DynamicPluginTensorDesc;

  Plugin(std::unique_ptr<tensorrt::Plugin> v3, V2Tensors tensors);

  int32_t getTensorRTVersion() const noexcept override {
    return nv8::kDynamicExt << 24 | host_version();
  }
  const char* getPluginType() const noexcept override { return v3_->getPluginName(); }
  const char* getPluginVersion() const noexcept override { return v3_->getPluginVersion(); }
  const char* getPluginNamespace() const noexcept override { return v3_->getPluginNamespace(); }
  int32_t getNbOutputs() const noexcept override { return v3_->getNbOutputs(); }

  int32_t initialize() noexcept override { return int32_t{is_refused_}; }
  void attachToContext(void* cudnn, void* cublas, nv8::IGpuAllocator* allocator) noexcept override;
  nv8::IPluginV2DynamicExt* clone() const noexcept override;
  void destroy() noexcept override { delete this; }
  size_t getSerializationSize() const noexcept override { return saved_bytes().size(); }
  void serialize(void* buffer) const noexcept override;

  nv::DataType getOutputDataType(int32_t output, const nv::DataType* in,
                                 int32_t num_in) const noexcept override;
  nv8::DimsExprs getOutputDimensions(int32_t output, const nv8::DimsExprs* in, int32_t num_in,
                                     nv8::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t position, const Desc* all, int32_t num_in,
                                 int32_t num_out) noexcept override;
  void configurePlugin(const DynamicDesc* in, int32_t num_in, const DynamicDesc* out,
                       int32_t num_out) noexcept override;
  size_t getWorkspaceSize(const Desc* in, int32_t num_in, const Desc* out,
                          int32_t num_out) const noexcept override;
  int32_t enqueue(const Desc* in, const Desc* out, const void* const* in_data,
                  void* const* out_data, void* workspace, CUstream_st* stream) noexcept override;

 private:
  const OpgraftOp& op() const { return v3_->op(); }
  // V3 sees only the inputs in front of the size inputs.
  int count_data_inputs(int num_in) const;
  // Of the tensor at this position among the inputs and then the outputs, or 0.
  int32_t stated_type(int position) const;
  // Throws unless the node is in the form for TensorRT 8. `what` is the reason that it must be.
  void require_prepared(const char* what) const;
  void check_input_count(int num_in) const;

  nv::DynamicPluginTensorDesc to_v3(const DynamicDesc& desc, int position) const;
  nv::DynamicPluginTensorDesc to_v3(const Desc& desc, int position) const;
  // The data inputs and then the outputs.
  template <class V2Desc>
  std::vector<nv::DynamicPluginTensorDesc> to_v3(const V2Desc* in, int num_in,
                                                 const V2Desc* out) const;
  std::string saved_bytes() const noexcept;

  std::unique_ptr<tensorrt::Plugin> v3_;
  V2Tensors tensors_;
  size_t profile_workspace_ = 0;  // The most that any shape within the profiles needs.
  bool is_refused_ = false;       // configurePlugin has no result, so later calls report its error.
  std::vector<nv::PluginTensorDesc> announced_;  // What onShapeChange has accepted last.
};

}  // namespace opgraft::tensorrt::v2
