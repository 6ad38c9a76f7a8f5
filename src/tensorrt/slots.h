// The vtable slots of the methods whose position differs between TensorRT versions. These methods
// are called by slot number.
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
// TensorRT 8.5 has no logger finder and no load_library.
inline constexpr Slots kSlots8{0, 0, 10, 0, 1, 7};
inline constexpr Slots kSlots860{0, 0, 5, 0, 1, 11};  // Only 8.6.0 has this order.
inline constexpr Slots kSlots10{0, 0, 10, 12, 13, 15};
inline constexpr Slots kSlots11{4, 4, 6, 8, 9, 11};

template <class Result, class... Arguments>
Result call_slot(void* object, int slot, Arguments... arguments) {
  void* const* table = *static_cast<void* const* const*>(object);
  return reinterpret_cast<Result (*)(void*, Arguments...)>(table[slot])(object, arguments...);
}

}  // namespace opgraft::tensorrt
