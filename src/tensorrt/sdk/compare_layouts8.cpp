// Compares opgraft's declarations for TensorRT 8 with the headers of 8.5 or 8.6.
#define OPGRAFT_TENSORRT_SDK
#include "tensorrt/sdk/compare.h"
#include "tensorrt/v2/declarations.h"

namespace own = nvinfer8;

namespace {

// These two are overloaded in the SDK, or stand in another namespace there.
#define DYNAMIC_SLOT(m, Result, ...)                 \
  compare(#m, slot_of(&own::IPluginV2DynamicExt::m), \
          slot_of<Result(nv::IPluginV2DynamicExt::*) __VA_ARGS__>(&nv::IPluginV2DynamicExt::m))
#define BACKING_SLOT(m) compare(#m, slot_of(&own::m), slot_of(&nv::apiv::m))
#define PLUGIN_SLOT(m) SLOT(IPluginV2DynamicExt::m)

namespace nv = nvinfer1;
using Desc = const nv::PluginTensorDesc*;
using DynamicDesc = const nv::DynamicPluginTensorDesc*;

// clang-format off
void compare_data() {
  SIZE(Dims); OFFSET(Dims, d); SIZE(DimsExprs); OFFSET(DimsExprs, d);
  SIZE(PluginTensorDesc); OFFSET(PluginTensorDesc, type); OFFSET(PluginTensorDesc, format);
  OFFSET(PluginTensorDesc, scale);
  SIZE(DynamicPluginTensorDesc); OFFSET(DynamicPluginTensorDesc, min);
  OFFSET(DynamicPluginTensorDesc, max);
  SIZE(IDimensionExpr); SIZE(IExprBuilder);
}

void compare_slots() {
  PLUGIN_SLOT(getPluginType); PLUGIN_SLOT(getPluginVersion); PLUGIN_SLOT(getNbOutputs);
  PLUGIN_SLOT(initialize); PLUGIN_SLOT(terminate); PLUGIN_SLOT(getSerializationSize);
  PLUGIN_SLOT(serialize); PLUGIN_SLOT(destroy); PLUGIN_SLOT(clone); PLUGIN_SLOT(setPluginNamespace);
  PLUGIN_SLOT(getPluginNamespace); PLUGIN_SLOT(getOutputDataType); PLUGIN_SLOT(attachToContext);
  PLUGIN_SLOT(detachFromContext); PLUGIN_SLOT(supportsFormatCombination);
  DYNAMIC_SLOT(getOutputDimensions, nv::DimsExprs, (int32_t, const nv::DimsExprs*, int32_t, nv::IExprBuilder&));
  DYNAMIC_SLOT(configurePlugin, void, (DynamicDesc, int32_t, DynamicDesc, int32_t));
  DYNAMIC_SLOT(getWorkspaceSize, size_t, (Desc, int32_t, Desc, int32_t) const);
  DYNAMIC_SLOT(enqueue, int32_t, (Desc, Desc, const void* const*, void* const*, void*, cudaStream_t));

  SLOT(IPluginCreator::getTensorRTVersion); SLOT(IPluginCreator::getPluginName);
  SLOT(IPluginCreator::getPluginVersion); SLOT(IPluginCreator::getFieldNames);
  SLOT(IPluginCreator::createPlugin); SLOT(IPluginCreator::deserializePlugin);
  SLOT(IPluginCreator::setPluginNamespace); SLOT(IPluginCreator::getPluginNamespace);
  SLOT(IGpuAllocator::allocate); SLOT(IGpuAllocator::free); SLOT(IGpuAllocator::reallocate);
  SLOT(IGpuAllocator::deallocate);
  BACKING_SLOT(VDimensionExpr::isConstant); BACKING_SLOT(VDimensionExpr::getConstantValue);
  BACKING_SLOT(VExprBuilder::constant); BACKING_SLOT(VExprBuilder::operation);
}
// clang-format on

void compare_registry_slots() {
  using Registry = nv::IPluginRegistry;
  const auto& ours =
      NV_TENSORRT_VERSION == 8600 ? opgraft::tensorrt::kSlots860 : opgraft::tensorrt::kSlots8;
  compare("log", ours.log, slot_of(&nv::ILogger::log));
  compare("registerCreator", ours.register_creator, slot_of(&Registry::registerCreator));
  compare("getPluginCreatorList", ours.get_all_creators, slot_of(&Registry::getPluginCreatorList));
  compare("deregisterCreator", ours.deregister_creator, slot_of(&Registry::deregisterCreator));
#if NV_TENSORRT_MINOR >= 6
  compare("findLogger", ours.find_logger, slot_of(&nv::ILoggerFinder::findLogger));
  compare("loadLibrary", ours.load_library, slot_of(&Registry::loadLibrary));
#endif
}

}  // namespace

int main() {
  compare_data();
  compare_slots();
  compare_registry_slots();
  return report();
}
