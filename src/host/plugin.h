// V3 plugins and their creators, from any library, held through their real virtual tables.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "host/services.h"
#include "tensorrt/runtime.h"

namespace opgraft::host {

struct Field {
  std::string name;
  nv::PluginFieldType type = nv::PluginFieldType::kUNKNOWN;
  int32_t length = 0;
  std::string bytes;

  static Field text(const std::string& name, const std::string& value);
  static Field integer(const std::string& name, int32_t value);
};
using Fields = std::vector<Field>;
bool operator==(const Field& a, const Field& b);

using tensorrt::Identity;

// Throws an error that holds what the plugin has logged, unless `succeeded`.
void expect(bool succeeded, const char* method);

class Plugin {
 public:
  // Takes what `method` returned. Throws if that is null.
  Plugin(nv::IPluginV3* plugin, const char* method);

  // Each throws if the plugin lacks that capability.
  Identity identity() const;
  nv::IPluginV3OneBuild& builder() const;
  nv::IPluginV3OneRuntime& runner() const;

  Plugin clone() const;
  Plugin attach(Resources& resources) const;
  Fields saved_fields() const;

 private:
  nv::IPluginCapability& capability(nv::PluginCapabilityType type, std::string_view kind) const;

  std::unique_ptr<nv::IPluginV3> plugin_;
};

class Creator {
 public:
  explicit Creator(nv::IPluginCreatorV3One& creator) : creator_(&creator) {}

  Identity identity() const;
  // Names and types, without data.
  Fields declared_fields() const;

  // Like TensorRT's parser, it spoils and frees its copy of the fields at once.
  Plugin create(Fields fields, nv::TensorRTPhase phase) const;
  // For fields that outlive the plugin.
  Plugin create_in_place(const Fields& fields, nv::TensorRTPhase phase) const;

 private:
  nv::IPluginCreatorV3One* creator_;
};

enum class Interface : uint8_t {
  v3,
  v2,  // IPluginV2DynamicExt as TensorRT 8 lays it out. The host drives it through a V3 wrapper.
};

// Loads a library as TensorRT does, and gives its creators that have this interface.
std::vector<Creator> load_creators(const std::string& path, Interface interface = Interface::v3);
// `name` is "namespace::name" or a bare one. Without a version, the name must have just one.
Creator find_creator(const std::string& path, const std::string& name,
                     const std::string& version = "", Interface interface = Interface::v3);

}  // namespace opgraft::host
