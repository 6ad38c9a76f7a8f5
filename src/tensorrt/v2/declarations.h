// The plugin interface of TensorRT 8.5 and 8.6. Later versions reuse these names for other layouts,
// hence the separate namespace. Enums and plugin fields are the same in all versions. Methods stand
// in the order of their slots, and sdk/compare_layouts8.cpp checks them.
#pragma once

#ifdef OPGRAFT_TENSORRT_SDK
#include <NvInferRuntime.h>
#else
#include "tensorrt/declarations.h"
#endif

// NOLINTBEGIN(readability-identifier-naming): fixed by TensorRT.
namespace nvinfer8 {

using nvinfer1::DataType;
using nvinfer1::DimensionOperation;
using nvinfer1::PluginFieldCollection;
using nvinfer1::TensorFormat;

// The top byte of a plugin's getTensorRTVersion tells which interface it has.
inline constexpr int32_t kDynamicExt = 3;

class IDimensionExpr;

struct Dims {
  int32_t nbDims;
  int32_t d[8];
};

struct DimsExprs {
  int32_t nbDims;
  const IDimensionExpr* d[8];
};

struct PluginTensorDesc {
  Dims dims;
  DataType type;
  TensorFormat format;
  float scale;
};

struct DynamicPluginTensorDesc {
  PluginTensorDesc desc;
  Dims min;
  Dims max;
};

// Expressions and their builder are handles that forward to a backing object.
class VDimensionExpr {
 public:
  virtual ~VDimensionExpr() = default;
  virtual bool isConstant() const = 0;
  virtual int32_t getConstantValue() const = 0;
};

class VExprBuilder {
 public:
  virtual ~VExprBuilder() = default;
  virtual const IDimensionExpr* constant(int32_t value) = 0;
  virtual const IDimensionExpr* operation(DimensionOperation code, const IDimensionExpr& a,
                                          const IDimensionExpr& b) = 0;
};

class IDimensionExpr {
 public:
  bool isConstant() const { return mImpl->isConstant(); }
  int32_t getConstantValue() const { return mImpl->getConstantValue(); }

 protected:
  virtual ~IDimensionExpr() = default;
  VDimensionExpr* mImpl = nullptr;
};

class IExprBuilder {
 public:
  const IDimensionExpr* constant(int32_t value) { return mImpl->constant(value); }
  const IDimensionExpr* operation(DimensionOperation code, const IDimensionExpr& a,
                                  const IDimensionExpr& b) {
    return mImpl->operation(code, a, b);
  }

 protected:
  virtual ~IExprBuilder() = default;
  VExprBuilder* mImpl = nullptr;
};

class IGpuAllocator {
 public:
  virtual void* allocate(uint64_t size, uint64_t alignment, uint32_t flags) noexcept = 0;
  virtual void free(void* memory) noexcept { deallocate(memory); }
  virtual ~IGpuAllocator() = default;
  virtual void* reallocate(void*, uint64_t, uint64_t) noexcept { return nullptr; }
  virtual bool deallocate(void* memory) noexcept = 0;
};

// With the slots of its bases, IPluginV2 and IPluginV2Ext. The methods named "implicitBatch" fill
// slots that TensorRT does not call on a plugin with dynamic shapes.
class IPluginV2DynamicExt {
 public:
  virtual int32_t getTensorRTVersion() const noexcept = 0;
  virtual const char* getPluginType() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual int32_t getNbOutputs() const noexcept = 0;
  virtual Dims implicitBatchDimensions() noexcept { return {-1, {}}; }
  virtual bool implicitBatchSupportsFormat() const noexcept { return false; }
  virtual void implicitBatchConfigureWithFormat() noexcept {}
  virtual int32_t initialize() noexcept = 0;
  virtual void terminate() noexcept {}
  virtual size_t implicitBatchWorkspaceSize() const noexcept { return 0; }
  virtual int32_t implicitBatchEnqueue() noexcept { return 1; }
  virtual size_t getSerializationSize() const noexcept = 0;
  virtual void serialize(void* buffer) const noexcept = 0;
  virtual void destroy() noexcept = 0;
  virtual IPluginV2DynamicExt* clone() const noexcept = 0;
  virtual void setPluginNamespace(const char*) noexcept {}
  virtual const char* getPluginNamespace() const noexcept = 0;
  virtual ~IPluginV2DynamicExt() = default;

  virtual DataType getOutputDataType(int32_t output, const DataType* in,
                                     int32_t num_in) const noexcept = 0;
  virtual bool implicitBatchBroadcastsOutput() const noexcept { return false; }
  virtual bool implicitBatchBroadcastsInput() const noexcept { return true; }
  virtual void implicitBatchConfigure() noexcept {}
  virtual void attachToContext(void* /*cudnn*/, void* /*cublas*/, IGpuAllocator*) noexcept {}
  virtual void detachFromContext() noexcept {}

  virtual DimsExprs getOutputDimensions(int32_t output, const DimsExprs* in, int32_t num_in,
                                        IExprBuilder& builder) noexcept = 0;
  virtual bool supportsFormatCombination(int32_t position, const PluginTensorDesc* all,
                                         int32_t num_in, int32_t num_out) noexcept = 0;
  virtual void configurePlugin(const DynamicPluginTensorDesc* in, int32_t num_in,
                               const DynamicPluginTensorDesc* out, int32_t num_out) noexcept = 0;
  virtual size_t getWorkspaceSize(const PluginTensorDesc* in, int32_t num_in,
                                  const PluginTensorDesc* out, int32_t num_out) const noexcept = 0;
  virtual int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc* out,
                          const void* const* in_data, void* const* out_data, void* workspace,
                          CUstream_st* stream) noexcept = 0;
};

class IPluginCreator {
 public:
  virtual int32_t getTensorRTVersion() const noexcept = 0;
  virtual const char* getPluginName() const noexcept = 0;
  virtual const char* getPluginVersion() const noexcept = 0;
  virtual const PluginFieldCollection* getFieldNames() noexcept = 0;
  virtual IPluginV2DynamicExt* createPlugin(const char* name,
                                            const PluginFieldCollection* fields) noexcept = 0;
  virtual IPluginV2DynamicExt* deserializePlugin(const char* name, const void* bytes,
                                                 size_t size) noexcept = 0;
  virtual void setPluginNamespace(const char*) noexcept {}
  virtual const char* getPluginNamespace() const noexcept = 0;
  virtual ~IPluginCreator() = default;
};

}  // namespace nvinfer8
// NOLINTEND(readability-identifier-naming)
