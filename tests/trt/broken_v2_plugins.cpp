// Hand-written TensorRT 8 plugins with an empty output, for testing `opgraft check`. The one named
// "sound" is correct, and each of the others has one defect. Like most plugin libraries for
// TensorRT 8, this one registers its creators when it is loaded.
#include <array>
#include <cstring>
#include <new>
#include <string_view>

#include "tensorrt/slots.h"
#include "tensorrt/v2/declarations.h"

extern "C" void* getPluginRegistry();  // NOLINT(readability-identifier-naming)

namespace {

using namespace nvinfer8;

constexpr int32_t kVersion = 8600;

class Plugin final : public IPluginV2DynamicExt {
 public:
  Plugin(const char* name, float factor) : name_(name), factor_(factor) {}

  int32_t getTensorRTVersion() const noexcept override {
    return (is("implicit_batch") ? 1 : kDynamicExt) << 24 | kVersion;
  }
  const char* getPluginType() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  int32_t getNbOutputs() const noexcept override { return 1; }
  int32_t initialize() noexcept override { return 0; }
  void destroy() noexcept override {
    if (!is("never_freed")) delete this;
  }
  IPluginV2DynamicExt* clone() const noexcept override {
    return new (std::nothrow) Plugin(name_, is("lossy_clone") ? 1 : factor_);
  }
  size_t getSerializationSize() const noexcept override { return is("short_size") ? 2 : 4; }
  void serialize(void* buffer) const noexcept override { std::memcpy(buffer, &factor_, 4); }

  DataType getOutputDataType(int32_t, const DataType* in, int32_t) const noexcept override {
    return in[0];
  }
  DimsExprs getOutputDimensions(int32_t, const DimsExprs* in, int32_t,
                                IExprBuilder& builder) noexcept override {
    DimsExprs shape = in[0];
    shape.d[0] = builder.operation(DimensionOperation::kPROD, *shape.d[0], *builder.constant(0));
    return shape;
  }
  bool supportsFormatCombination(int32_t position, const PluginTensorDesc* all, int32_t,
                                 int32_t) noexcept override {
    return all[position].format == TensorFormat::kLINEAR;
  }
  void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                       int32_t) noexcept override {}
  size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*,
                          int32_t) const noexcept override {
    return 0;
  }
  int32_t enqueue(const PluginTensorDesc*, const PluginTensorDesc*, const void* const*,
                  void* const*, void*, CUstream_st*) noexcept override {
    return 0;
  }

 private:
  bool is(std::string_view name) const { return name == name_; }

  const char* name_;
  float factor_;
};

class Creator final : public IPluginCreator {
 public:
  explicit Creator(const char* name) : name_(name) {
    using namespace opgraft::tensorrt;
    call_slot<bool>(getPluginRegistry(), kSlots8.register_creator, this, "");
  }

  int32_t getTensorRTVersion() const noexcept override { return kVersion; }
  const char* getPluginName() const noexcept override { return name_; }
  const char* getPluginVersion() const noexcept override { return "1"; }
  const char* getPluginNamespace() const noexcept override { return ""; }
  const PluginFieldCollection* getFieldNames() noexcept override {
    static const nvinfer1::PluginField field{"factor", nullptr, nvinfer1::PluginFieldType::kFLOAT32,
                                             1};
    static const PluginFieldCollection fields{1, &field};
    return &fields;
  }
  IPluginV2DynamicExt* createPlugin(const char*,
                                    const PluginFieldCollection* fields) noexcept override {
    return new (std::nothrow) Plugin(name_, *static_cast<const float*>(fields->fields[0].data));
  }
  IPluginV2DynamicExt* deserializePlugin(const char*, const void* bytes, size_t) noexcept override {
    float factor = 1;
    if (name_ != std::string_view("lossy_reload")) std::memcpy(&factor, bytes, sizeof factor);
    return new (std::nothrow) Plugin(name_, factor);
  }

 private:
  const char* name_;
};

std::array creators{Creator("sound"),      Creator("lossy_clone"), Creator("lossy_reload"),
                    Creator("short_size"), Creator("never_freed"), Creator("implicit_batch")};

}  // namespace
