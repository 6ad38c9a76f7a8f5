// Adapters from IPluginV2DynamicExt and its creator to IPluginV3 and its creator.
#include "host/v2_plugin.h"

#include <dlfcn.h>

#include <filesystem>

#include "core/library.h"
#include "tensorrt/v2/translation.h"

namespace opgraft::host {
namespace {

using namespace tensorrt::v2;

template <class From>
std::vector<nv8::PluginTensorDesc> to_v2(const From* first, int count) {
  std::vector<nv8::PluginTensorDesc> descs;
  for (const From* each = first; each != first + count; ++each) {
    if constexpr (std::is_same_v<From, nv::PluginTensorDesc>) {
      descs.push_back(translate_desc<nv8::PluginTensorDesc>(*each));
    } else {
      descs.push_back(translate_desc<nv8::PluginTensorDesc>(each->desc));
    }
  }
  return descs;
}

struct Allocator final : nv8::IGpuAllocator {
  void* allocate(uint64_t size, uint64_t alignment, uint32_t flags) noexcept override {
    return host->allocate(size, alignment, flags);
  }
  bool deallocate(void* memory) noexcept override { return host->deallocate(memory); }

  nv::IGpuAllocator* host = nullptr;
};

// Owns a V2 plugin, and detaches, terminates and destroys it. As in TensorRT, the engine's plugin
// is initialized and outlives the contexts' clones, which are attached but not initialized.
struct V2Handle {
  explicit V2Handle(nv8::IPluginV2DynamicExt* object) : plugin(object) {}
  V2Handle(const V2Handle&) = delete;
  V2Handle& operator=(const V2Handle&) = delete;
  ~V2Handle() {
    if (parent) plugin->detachFromContext();
    if (is_initialized) plugin->terminate();
    plugin->destroy();
  }

  nv8::IPluginV2DynamicExt* plugin;
  bool is_initialized = false;
  std::shared_ptr<V2Handle> parent;  // For a context's clone, the engine's plugin.
  Allocator allocator;
};

class V2Plugin final : public nv::IPluginV3,
                       public nv::IPluginV3OneCore,
                       public nv::IPluginV3OneBuild,
                       public nv::IPluginV3OneRuntime {
 public:
  using Desc = nv::PluginTensorDesc;
  using DynamicDesc = nv::DynamicPluginTensorDesc;

  // Returns null if `plugin` is null.
  static V2Plugin* wrap(nv8::IPluginV2DynamicExt* plugin) {
    return plugin ? new V2Plugin(plugin) : nullptr;
  }

  nv::IPluginCapability* getCapabilityInterface(nv::PluginCapabilityType type) noexcept override {
    using Type = nv::PluginCapabilityType;
    if (type == Type::kBUILD) return static_cast<nv::IPluginV3OneBuild*>(this);
    if (type == Type::kRUNTIME) return static_cast<nv::IPluginV3OneRuntime*>(this);
    return static_cast<nv::IPluginV3OneCore*>(this);
  }
  nv::IPluginV3* clone() noexcept override { return wrap(v2().clone()); }

  const char* getPluginName() const noexcept override { return v2().getPluginType(); }
  const char* getPluginVersion() const noexcept override { return v2().getPluginVersion(); }
  const char* getPluginNamespace() const noexcept override { return v2().getPluginNamespace(); }
  int32_t getNbOutputs() const noexcept override { return v2().getNbOutputs(); }

  int32_t getOutputDataTypes(nv::DataType* out, int32_t num_out, const nv::DataType* in,
                             int32_t num_in) const noexcept override {
    for (int i = 0; i < num_out; ++i) out[i] = v2().getOutputDataType(i, in, num_in);
    return 0;
  }

  int32_t getOutputShapes(const nv::DimsExprs* in, int32_t num_in, const nv::DimsExprs*, int32_t,
                          nv::DimsExprs* out, int32_t num_out,
                          nv::IExprBuilder& builder) noexcept override {
    BuilderAdapter<Layout8, Layout10> adapter(builder);
    std::vector<nv8::DimsExprs> inputs(num_in);
    for (int i = 0; i < num_in; ++i) inputs[i] = adapter.from_host(in[i]);
    for (int i = 0; i < num_out; ++i) {
      out[i] = adapter.to_host(v2().getOutputDimensions(i, inputs.data(), num_in, adapter));
      if (out[i].nbDims < 0) return 1;
    }
    return 0;
  }

  bool supportsFormatCombination(int32_t position, const DynamicDesc* all, int32_t num_in,
                                 int32_t num_out) noexcept override {
    return v2().supportsFormatCombination(position, to_v2(all, num_in + num_out).data(), num_in,
                                          num_out);
  }

  int32_t configurePlugin(const DynamicDesc* in, int32_t num_in, const DynamicDesc* out,
                          int32_t num_out) noexcept override {
    profile_.clear();
    for (int i = 0; i < num_in + num_out; ++i) {
      const DynamicDesc& each = i < num_in ? in[i] : out[i - num_in];
      profile_.push_back({to_v2(&each, 1)[0], translate_dims<nv8::Dims>(each.min),
                          translate_dims<nv8::Dims>(each.max)});
    }
    v2().configurePlugin(profile_.data(), num_in, &profile_[num_in], num_out);
    return 0;
  }

  size_t getWorkspaceSize(const DynamicDesc*, int32_t num_in, const DynamicDesc*,
                          int32_t num_out) const noexcept override {
    std::vector<nv8::PluginTensorDesc> largest;
    for (const nv8::DynamicPluginTensorDesc& each : profile_) {
      largest.emplace_back(each.desc).dims = each.max;
    }
    return v2().getWorkspaceSize(largest.data(), num_in, &largest[num_in], num_out);
  }

  int32_t onShapeChange(const Desc* in, int32_t num_in, const Desc* out,
                        int32_t num_out) noexcept override {
    num_inputs_ = num_in;
    std::vector<nv8::DynamicPluginTensorDesc> all;
    for (int i = 0; i < num_in + num_out; ++i) {
      const nv8::PluginTensorDesc desc = to_v2(i < num_in ? &in[i] : &out[i - num_in], 1)[0];
      all.push_back({desc, desc.dims, desc.dims});
      if (!profile_.empty()) all[i] = {desc, profile_[i].min, profile_[i].max};
    }
    v2().configurePlugin(all.data(), num_in, &all[num_in], num_out);
    return 0;
  }

  int32_t enqueue(const Desc* in, const Desc* out, const void* const* in_data,
                  void* const* out_data, void* workspace, CUstream_st* stream) noexcept override {
    return v2().enqueue(to_v2(in, num_inputs_).data(), to_v2(out, getNbOutputs()).data(), in_data,
                        out_data, workspace, stream);
  }

  // Passes null cuDNN and cuBLAS handles, as an engine built without those libraries does.
  nv::IPluginV3* attachToContext(nv::IPluginResourceContext* context) noexcept override {
    if (!handle_->is_initialized && v2().initialize() != 0) {
      log_error("initialize failed");
      return nullptr;
    }
    handle_->is_initialized = true;
    V2Plugin* attached = wrap(v2().clone());
    if (!attached) return nullptr;
    attached->profile_ = profile_;
    attached->handle_->parent = handle_;
    attached->handle_->allocator.host = context->getGpuAllocator();
    attached->v2().attachToContext(nullptr, nullptr, &attached->handle_->allocator);
    return attached;
  }

  const nv::PluginFieldCollection* getFieldsToSerialize() noexcept override {
    constexpr size_t kGuardSize = 4096;
    constexpr char kPattern = 0x5a;
    const size_t size = v2().getSerializationSize();
    saved_.assign(size + kGuardSize, kPattern);
    v2().serialize(saved_.data());
    if (saved_.find_first_not_of(kPattern, size) != std::string::npos) {
      log_error(concat("serialize writes more than the ", size, " bytes of getSerializationSize"));
      return nullptr;
    }
    saved_field_ = {"serialized", saved_.data(), nv::PluginFieldType::kUNKNOWN, int32_t(size)};
    saved_fields_ = {1, &saved_field_};
    return &saved_fields_;
  }

 private:
  explicit V2Plugin(nv8::IPluginV2DynamicExt* plugin)
      : handle_(std::make_shared<V2Handle>(plugin)) {}

  nv8::IPluginV2DynamicExt& v2() const { return *handle_->plugin; }

  std::shared_ptr<V2Handle> handle_;
  std::vector<nv8::DynamicPluginTensorDesc> profile_;  // The inputs, then the outputs.
  int32_t num_inputs_ = 0;
  std::string saved_;
  nv::PluginField saved_field_{};
  nv::PluginFieldCollection saved_fields_{};
};

class V2Creator final : public nv::IPluginCreatorV3One {
 public:
  explicit V2Creator(void* creator) : v2_(static_cast<nv8::IPluginCreator*>(creator)) {}

  nv::IPluginV3* createPlugin(const char* name, const nv::PluginFieldCollection* fields,
                              nv::TensorRTPhase phase) noexcept override {
    const bool is_saved = phase == nv::TensorRTPhase::kRUNTIME;
    const nv::PluginField saved = fields->nbFields > 0 ? fields->fields[0] : nv::PluginField{};
    nv8::IPluginV2DynamicExt* plugin = is_saved
                                           ? v2_->deserializePlugin(name, saved.data, saved.length)
                                           : v2_->createPlugin(name, fields);
    if (plugin && plugin->getTensorRTVersion() >> 24 != nv8::kDynamicExt) {
      plugin->destroy();
      log_error("it is no IPluginV2DynamicExt, and the host drives no other V2 plugins");
      return nullptr;
    }
    return V2Plugin::wrap(plugin);
  }
  const nv::PluginFieldCollection* getFieldNames() noexcept override {
    return v2_->getFieldNames();
  }
  const char* getPluginName() const noexcept override { return v2_->getPluginName(); }
  const char* getPluginVersion() const noexcept override { return v2_->getPluginVersion(); }
  const char* getPluginNamespace() const noexcept override { return v2_->getPluginNamespace(); }

 private:
  nv8::IPluginCreator* v2_;
};

std::vector<void*> exported_creators(void* library) {
  auto* set_finder = reinterpret_cast<void (*)(void*)>(dlsym(library, "setLoggerFinder"));
  auto* get = reinterpret_cast<void* const* (*)(int32_t&)>(dlsym(library, "getPluginCreators"));
  if (!set_finder || !get) return {};
  // If a logger finder is set, an op library returns these creators only to TensorRT 8 itself, so
  // the finder is cleared during the call below.
  const bool is_op_library = dlsym(library, "opgraft_library") != nullptr;
  // If any other library has both exports, these creators have the layout of TensorRT 10.
  if (!is_op_library && dlsym(library, "getCreators")) return {};
  set_finder(is_op_library ? nullptr : logger_finder());
  int32_t count = 0;
  void* const* first = get(count);
  if (is_op_library) set_finder(logger_finder());
  expect(first != nullptr, "getPluginCreators");
  return {first, first + count};
}

std::vector<void*> registered_creators(void* library, const std::string& path) {
  // NVIDIA's plugin library registers its creators only when this function is called.
  void* init = dlsym(library, "initLibNvInferPlugins");
  if (init) reinterpret_cast<bool (*)(void*, const char*)>(init)(nullptr, "");
  std::vector<void*> found;
  for (const tensorrt::Runtime& runtime : tensorrt::Runtime::all_loaded()) {
    if (!runtime.takes_v2()) continue;
    for (void* creator : runtime.creators()) {
      std::error_code ignored;
      const char* owner = tensorrt::library_of(*static_cast<void**>(creator));
      if (std::filesystem::equivalent(owner, path, ignored)) found.push_back(creator);
    }
  }
  return found;
}

}  // namespace

std::vector<Creator> load_v2_creators(const std::string& path) {
  static std::mutex mutex;
  static std::map<void*, V2Creator> wrappers;  // Never erased, since libraries stay loaded.
  void* library = open_shared_library(path);
  std::vector<void*> found = exported_creators(library);
  if (found.empty()) found = registered_creators(library, path);

  const std::scoped_lock lock(mutex);
  std::vector<Creator> creators;
  creators.reserve(found.size());
  for (void* each : found) creators.emplace_back(wrappers.try_emplace(each, each).first->second);
  return creators;
}

}  // namespace opgraft::host
