// Hand-written V3 plugins that compute y = factor * x, for testing `opgraft check`. The one named
// "sound" is correct, and each of the others has one defect.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <deque>
#include <string>
#include <vector>

#include "tensorrt/declarations.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>

__global__ void scale(const float* x, float* y, float factor, int64_t count, int64_t step) {
  for (int64_t i = threadIdx.x * step; i < count; i += blockDim.x * step) y[i] = factor * x[i];
}
#endif

namespace {

using namespace nvinfer1;

constexpr std::array kNames{
    "sound",         "renamed",           "borrowed_fields", "lossy_clone",    "lossy_reload",
    "unsaved_state", "host_leak",         "gpu_leak",        "allocator_leak", "short_shape",
    "stray_write",   "workspace_overrun", "holes",           "accumulates",    "wrong_stream",
    "synchronises",  "crashes",           "exits",           "wild_write"};

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuild,
                     public IPluginV3OneRuntime {
 public:
  Plugin(const char* name, const float* factor)
      : name_(name), borrowed_factor_(factor), copied_factor_(*factor) {}

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuild*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override {
    if (is("crashes")) std::abort();
    if (is("exits")) std::_Exit(0);
    if (is("host_leak")) leaked().emplace_back(100, 'x');
    auto* copy = new (std::nothrow) Plugin(*this);
    if (is("lossy_clone")) copy->copied_factor_ = 1;
    return copy;
  }
  IPluginV3* attachToContext([[maybe_unused]] IPluginResourceContext* context) noexcept override {
#ifdef __CUDACC__
    void* memory = nullptr;
    if (is("gpu_leak")) cudaMalloc(&memory, 1 << 20);
    if (is("allocator_leak")) context->getGpuAllocator()->allocate(256, 256, 0);
#endif
    return new (std::nothrow) Plugin(*this);
  }
  const PluginFieldCollection* getFieldsToSerialize() noexcept override {
    field_ = {"factor", &factor(), PluginFieldType::kFLOAT32, 1};
    fields_ = {is("unsaved_state") ? 0 : 1, &field_};
    return &fields_;
  }

  const char* getPluginName() const noexcept override { return is("renamed") ? "other" : name_; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }

  int32_t getNbOutputs() const noexcept override { return 1; }
  int32_t getOutputDataTypes(DataType* out, int32_t, const DataType* in,
                             int32_t) const noexcept override {
    out[0] = in[0];
    return 0;
  }
  int32_t getOutputShapes(const DimsExprs* in, int32_t, const DimsExprs*, int32_t, DimsExprs* out,
                          int32_t, IExprBuilder& builder) noexcept override {
    out[0] = in[0];
    if (is("short_shape"))
      out[0].d[0] =
          builder.operation(DimensionOperation::kFLOOR_DIV, *in[0].d[0], *builder.constant(2));
    return 0;
  }
  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* all, int32_t,
                                 int32_t) noexcept override {
    return all[position].desc.type == DataType::kFLOAT &&
           all[position].desc.format == TensorFormat::kLINEAR;
  }
  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return 0;
  }
  size_t getWorkspaceSize(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return 64;
  }
  int32_t onShapeChange(const PluginTensorDesc*, int32_t, const PluginTensorDesc*,
                        int32_t) noexcept override {
    return 0;
  }

#ifdef __CUDACC__
  int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs,
                  void* const* outputs, void* workspace, cudaStream_t stream) noexcept override {
    int64_t count = 1;
    for (int axis = 0; axis < in->dims.nbDims; ++axis) count *= in->dims.d[axis];
    const auto* x = static_cast<const float*>(inputs[0]);
    auto* y = static_cast<float*>(outputs[0]);
    cudaMemsetAsync(workspace, 0, is("workspace_overrun") ? 68 : 64, stream);
    if (is("stray_write")) cudaMemsetAsync(y - 3, 0, sizeof(float), stream);
    if (is("wild_write")) y = nullptr;
    scale<<<1, 64, 0, is("wrong_stream") ? nullptr : stream>>>(
        is("accumulates") ? y : x, y, factor(), count, is("holes") ? 2 : 1);
    if (is("synchronises")) cudaStreamSynchronize(stream);
    return cudaGetLastError();
  }
#else
  int32_t enqueue(const PluginTensorDesc*, const PluginTensorDesc*, const void* const*,
                  void* const*, void*, CUstream_st*) noexcept override {
    return 1;
  }
#endif

 private:
  bool is(std::string_view name) const { return name == name_; }
  const float& factor() const { return is("borrowed_fields") ? *borrowed_factor_ : copied_factor_; }
  static std::deque<std::string>& leaked() {
    static std::deque<std::string> strings;
    return strings;
  }

  const char* name_;
  const float* borrowed_factor_;
  float copied_factor_;
  PluginField field_{};
  PluginFieldCollection fields_{};
};

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const char* name) : name_(name) {}

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase phase) noexcept override {
    static constexpr float kDefault = 1;
    const bool drops_fields =
        phase == TensorRTPhase::kRUNTIME && name_ == std::string_view("lossy_reload");
    const void* factor = fields->nbFields > 0 && !drops_fields ? fields->fields[0].data : &kDefault;
    return new (std::nothrow) Plugin(name_, static_cast<const float*>(factor));
  }
  const PluginFieldCollection* getFieldNames() noexcept override {
    static const PluginField field{"factor", nullptr, PluginFieldType::kFLOAT32, 1};
    static const PluginFieldCollection fields{1, &field};
    return &fields;
  }
  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }

 private:
  const char* name_;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): named by TensorRT.
extern "C" void setLoggerFinder(void*) {}

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static std::deque<Creator> creators(kNames.begin(), kNames.end());
  static std::array<IPluginCreatorInterface*, kNames.size()> pointers;
  std::transform(creators.begin(), creators.end(), pointers.begin(),
                 [](Creator& each) { return &each; });
  count = int32_t(pointers.size());
  return pointers.data();
}
// NOLINTEND(readability-identifier-naming)
