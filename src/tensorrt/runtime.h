// The TensorRT libraries in this process, reached without linking to any.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tensorrt/api.h"
#include "tensorrt/slots.h"

namespace opgraft::tensorrt {

// TensorRT 8.6.0 calls itself 8600, 10.16 101600, and TensorRT-RTX 1.7 10701.
inline constexpr int32_t kVersion85 = 8500;
inline constexpr int32_t kVersion86 = 8600;

inline constexpr std::string_view kCreatorV3 = "PLUGIN CREATOR_V3ONE";

// What a registry knows a creator by.
struct Identity {
  std::string name;
  std::string version;
  std::string name_space;
};
bool operator==(const Identity& a, const Identity& b);

inline std::string text_or_empty(const char* text) { return text ? text : ""; }

template <class Named>
Identity identity_of(const Named& named) {
  return {text_or_empty(named.getPluginName()), text_or_empty(named.getPluginVersion()),
          text_or_empty(named.getPluginNamespace())};
}

// The file that `address` lies in, or "".
const char* library_of(const void* address);
std::string_view file_name(std::string_view path);

class Runtime {
 public:
  // The library must be loaded.
  explicit Runtime(const char* path);
  // Those that take plugins: TensorRT 8.5, 8.6, 10 and 11, full or lean.
  static std::vector<Runtime> all_loaded();
  // The one that `address` lies in. Any other host counts as TensorRT 10.
  static Runtime containing(const void* address);
  // Whether the file is TensorRT's, or TensorRT-RTX's.
  static bool is_library(const char* path);

  int32_t version() const { return version_; }
  // Whether its plugins are IPluginV2DynamicExt in the layout of TensorRT 8, rather than IPluginV3.
  bool takes_v2() const;
  const Slots& slots() const;
  void* logger() const;
  // Creators are untyped here, because their layout depends on the version.
  std::vector<void*> creators() const;
  // Nothing for a kind of creator that opgraft does not know.
  std::optional<Identity> identify(void* creator) const;
  bool load_library(const std::string& path) const;
  bool add(void* creator, const char* name_space) const;
  void remove(void* creator) const;

 private:
  void* call(const char* function) const;

  std::string path_;
  int32_t version_ = 0;
};

void set_logger_finder(void* finder);
// The library that has set the finder, and so is loading this one.
std::optional<Runtime> finder_host();
// To the application's logger if there is one, else to standard error.
void log_error(const char* message) noexcept;

}  // namespace opgraft::tensorrt
