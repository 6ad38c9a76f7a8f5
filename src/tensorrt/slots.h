// The methods whose slots moved in TensorRT 11, and which are therefore called by number.
#pragma once

namespace opgraft::tensorrt {

struct Slots {
  int log;
  int find_logger;
  int load_library;
  int register_creator;
  int get_all_creators;
  int deregister_creator;
};
inline constexpr Slots kSlots10{0, 0, 10, 12, 13, 15};
inline constexpr Slots kSlots11{4, 4, 6, 8, 9, 11};

template <class Result, class... Arguments>
Result call_slot(void* object, int slot, Arguments... arguments) {
  void* const* table = *static_cast<void* const* const*>(object);
  return reinterpret_cast<Result (*)(void*, Arguments...)>(table[slot])(object, arguments...);
}

}  // namespace opgraft::tensorrt
