// Wrappers for the V3 plugins and creators of any library. They call through the real vtables.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "host/services.h"
#include "tensorrt/runtime.h"

namespace opgraft::host {

// A PluginField that owns its name and data.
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

// If `succeeded` is false, throws an error that names `method` and includes the plugin's log.
void expect(bool succeeded, const char* method);

class Plugin {
 public:
  // Takes ownership of the plugin that `method` returned. Throws if it is null.
  Plugin(nv::IPluginV3* plugin, const char* method);

  // Each throws if the plugin lacks that capability.
  Identity identity() const;
  nv::IPluginV3OneBuild& builder() const;
  nv::IPluginV3OneRuntime& runtime() const;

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

  // Zeroes and frees its copy of the fields right after the call. TensorRT's parser frees them too,
  // so this exposes a plugin that keeps pointers to them.
  Plugin create(Fields fields, nv::TensorRTPhase phase) const;
  // Passes the fields without copying them. They must outlive the plugin.
  Plugin create_in_place(const Fields& fields, nv::TensorRTPhase phase) const;

 private:
  nv::IPluginCreatorV3One* creator_;
};

enum class Interface : uint8_t {
  v3,
  v2,  // IPluginV2DynamicExt in the layout of TensorRT 8, driven through a V3 wrapper.
};

// Loads a library as TensorRT does, and returns its creators that have this interface.
std::vector<Creator> load_creators(const std::string& path, Interface interface = Interface::v3);
// `name` is "namespace::name", or just the name if there is no namespace. `version` may be empty if
// the library has only one version of the plugin.
Creator find_creator(const std::string& path, const std::string& name,
                     const std::string& version = "", Interface interface = Interface::v3);

}  // namespace opgraft::host
