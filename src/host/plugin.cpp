// Loads plugin creators from a library, and calls creators and plugins with error checking.
#include "host/plugin.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <tuple>

#include "core/library.h"
#include "host/v2_plugin.h"

namespace opgraft::host {
namespace {

using tensorrt::identity_of;
using tensorrt::text_or_empty;

size_t byte_size(const nv::PluginField& field) {
  // The bits per element, indexed by PluginFieldType. The last two are the 4-bit types.
  constexpr std::array<size_t, 14> kBits{16, 32, 64, 8, 16, 32, 8, 8 * sizeof(nv::Dims),
                                         8,  16, 64, 8, 4,  4};
  if (size_t(field.type) >= kBits.size() || field.length < 0) {
    fail("the field ", quote(text_or_empty(field.name)), " has an invalid type or length");
  }
  return (kBits[size_t(field.type)] * field.length + 7) / 8;
}

Fields copy_fields(const nv::PluginFieldCollection* collection, const char* method) {
  expect(collection != nullptr, method);
  Fields fields;
  for (int i = 0; i < collection->nbFields; ++i) {
    const nv::PluginField& field = collection->fields[i];
    const auto* data = static_cast<const char*>(field.data);
    fields.push_back({text_or_empty(field.name), field.type, field.length,
                      data ? std::string(data, byte_size(field)) : ""});
  }
  return fields;
}

}  // namespace

Field Field::text(const std::string& name, const std::string& value) {
  return {name, nv::PluginFieldType::kCHAR, int32_t(value.size() + 1), value + '\0'};
}

Field Field::integer(const std::string& name, int32_t value) {
  return {
      name, nv::PluginFieldType::kINT32, 1, {reinterpret_cast<const char*>(&value), sizeof value}};
}

bool operator==(const Field& a, const Field& b) {
  return std::tie(a.name, a.type, a.length, a.bytes) == std::tie(b.name, b.type, b.length, b.bytes);
}

void expect(bool succeeded, const char* method) {
  const std::string log = take_log();
  if (!succeeded) fail(method, " failed", log.empty() ? "" : ": ", log);
}

Plugin::Plugin(nv::IPluginV3* plugin, const char* method) : plugin_(plugin) {
  expect(plugin != nullptr, method);
}

nv::IPluginCapability& Plugin::capability(nv::PluginCapabilityType type,
                                          std::string_view kind) const {
  nv::IPluginCapability* found = plugin_->getCapabilityInterface(type);
  if (!found) fail("the plugin lacks the capability ", kind);
  if (const std::string given = text_or_empty(found->getInterfaceInfo().kind); given != kind) {
    fail("getCapabilityInterface gives ", quote(given), " for ", kind);
  }
  return *found;
}

Identity Plugin::identity() const {
  return identity_of(static_cast<nv::IPluginV3OneCore&>(
      capability(nv::PluginCapabilityType::kCORE, "PLUGIN_V3ONE_CORE")));
}

nv::IPluginV3OneBuild& Plugin::builder() const {
  return static_cast<nv::IPluginV3OneBuild&>(
      capability(nv::PluginCapabilityType::kBUILD, "PLUGIN_V3ONE_BUILD"));
}

nv::IPluginV3OneRuntime& Plugin::runtime() const {
  return static_cast<nv::IPluginV3OneRuntime&>(
      capability(nv::PluginCapabilityType::kRUNTIME, "PLUGIN_V3ONE_RUNTIME"));
}

Plugin Plugin::clone() const { return {plugin_->clone(), "clone"}; }

Plugin Plugin::attach(Resources& resources) const {
  return {runtime().attachToContext(&resources), "attachToContext"};
}

Fields Plugin::saved_fields() const {
  return copy_fields(runtime().getFieldsToSerialize(), "getFieldsToSerialize");
}

Identity Creator::identity() const { return identity_of(*creator_); }

Fields Creator::declared_fields() const {
  return copy_fields(creator_->getFieldNames(), "getFieldNames");
}

Plugin Creator::create_in_place(const Fields& fields, nv::TensorRTPhase phase) const {
  std::vector<nv::PluginField> trt_fields;
  for (const Field& field : fields) {
    trt_fields.push_back({field.name.c_str(), field.bytes.empty() ? nullptr : field.bytes.data(),
                          field.type, field.length});
    if (field.length > 0 && !field.bytes.empty() &&
        byte_size(trt_fields.back()) > field.bytes.size()) {
      fail("the field ", quote(field.name), " is longer than its data");
    }
  }
  const nv::PluginFieldCollection collection{int32_t(trt_fields.size()), trt_fields.data()};
  return {creator_->createPlugin("layer", &collection, phase), "createPlugin"};
}

Plugin Creator::create(Fields fields, nv::TensorRTPhase phase) const {
  Plugin plugin = create_in_place(fields, phase);
  for (Field& field : fields) explicit_bzero(field.bytes.data(), field.bytes.size());
  return plugin;
}

std::vector<Creator> load_creators(const std::string& path, Interface interface) {
  if (interface == Interface::v2) return load_v2_creators(path);
  void* library = open_shared_library(path);
  void* set_finder = dlsym(library, "setLoggerFinder");
  void* get_creators = dlsym(library, "getCreators");
  if (!set_finder || !get_creators) return {};
  reinterpret_cast<void (*)(void*)>(set_finder)(logger_finder());
  int32_t count = 0;
  auto* const* all =
      reinterpret_cast<nv::IPluginCreatorInterface* const* (*)(int32_t&)>(get_creators)(count);
  expect(all != nullptr && count > 0, "getCreators");
  std::vector<Creator> creators;
  for (int i = 0; i < count; ++i) {
    if (text_or_empty(all[i]->getInterfaceInfo().kind) == tensorrt::kCreatorV3) {
      creators.emplace_back(*static_cast<nv::IPluginCreatorV3One*>(all[i]));
    }
  }
  return creators;
}

Creator find_creator(const std::string& path, const std::string& name, const std::string& version,
                     Interface interface) {
  std::vector<Creator> matches;
  std::vector<std::string> known;
  for (const Creator& creator : load_creators(path, interface)) {
    const Identity id = creator.identity();
    const std::string full_name = id.name_space.empty() ? id.name : id.name_space + "::" + id.name;
    known.push_back(concat(full_name, " version ", id.version));
    if (full_name == name && (version.empty() || version == id.version)) matches.push_back(creator);
  }
  if (matches.size() != 1) {
    fail(path, " has ", matches.size(), " plugins that match ", quote(name), "; it holds ",
         known.empty() ? "none of that interface" : join(known));
  }
  return matches.front();
}

}  // namespace opgraft::host
