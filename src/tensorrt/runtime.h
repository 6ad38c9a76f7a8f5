// The TensorRT libraries in this process, reached without linking to any.
#pragma once

#include <string>
#include <vector>

#include "tensorrt/api.h"

namespace opgraft::tensorrt {

// Calls the virtual method in `slot`, for the classes whose slots moved in TensorRT 11.
template <class Result, class... Arguments>
Result call_slot(void* object, int slot, Arguments... arguments) {
  void* const* table = *static_cast<void* const* const*>(object);
  return reinterpret_cast<Result (*)(void*, Arguments...)>(table[slot])(object, arguments...);
}

struct Slots {
  int log;
  int find_logger;
  int register_creator;
  int get_all_creators;
  int deregister_creator;
};
inline constexpr Slots kSlots10{0, 0, 12, 13, 15};
inline constexpr Slots kSlots11{4, 4, 8, 9, 11};

class Runtime {
 public:
  // Those that take plugins: TensorRT 10 and 11, full or lean.
  static std::vector<Runtime> all_loaded();
  // The one that `address` lies in. Any other host counts as TensorRT 10.
  static Runtime containing(const void* address);
  // Whether the file is TensorRT's, or TensorRT-RTX's.
  static bool is_library(const char* path);

  const Slots& slots() const;
  void* logger() const;
  std::vector<nv::IPluginCreatorInterface*> creators() const;
  bool add(nv::IPluginCreatorInterface& creator, const char* name_space) const;
  void remove(nv::IPluginCreatorInterface& creator) const;

 private:
  explicit Runtime(const char* path);
  void* call(const char* function) const;

  std::string path_;
  int32_t version_ = 0;
};

void set_logger_finder(void* finder);
// To the application's logger if there is one, else to standard error.
void log_error(const char* message) noexcept;

}  // namespace opgraft::tensorrt
