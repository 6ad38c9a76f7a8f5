// The TensorRT libraries in this process, reached without linking to any.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tensorrt/api.h"
#include "tensorrt/slots.h"

namespace opgraft::tensorrt {

// The file that `address` lies in, or "".
const char* library_of(const void* address);
std::string_view file_name(std::string_view path);

class Runtime {
 public:
  // The library must be loaded.
  explicit Runtime(const char* path);
  // Those that take plugins: TensorRT 10 and 11, full or lean.
  static std::vector<Runtime> all_loaded();
  // The one that `address` lies in. Any other host counts as TensorRT 10.
  static Runtime containing(const void* address);
  // Whether the file is TensorRT's, or TensorRT-RTX's.
  static bool is_library(const char* path);

  int32_t version() const { return version_; }
  const Slots& slots() const;
  void* logger() const;
  std::vector<nv::IPluginCreatorInterface*> creators() const;
  bool load_library(const std::string& path) const;
  bool add(nv::IPluginCreatorInterface& creator, const char* name_space) const;
  void remove(nv::IPluginCreatorInterface& creator) const;

 private:
  void* call(const char* function) const;

  std::string path_;
  int32_t version_ = 0;
};

void set_logger_finder(void* finder);
// To the application's logger if there is one, else to standard error.
void log_error(const char* message) noexcept;

}  // namespace opgraft::tensorrt
