// A list attribute that kernels can read on both devices.
#pragma once

#include <opgraft/portable.h>

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace opgraft {

// Up to `Capacity` items, stored in the object itself. Copying it copies the items, so they reach
// the GPU among a kernel's parameters, whereas those of a std::vector stay in host memory.
template <class T, int Capacity = 16>
class SmallList {
  static_assert(std::is_trivially_copyable_v<T>, "a SmallList holds numbers, bools or enums");
  static_assert(Capacity > 0, "a SmallList needs room for at least one item");

 public:
  SmallList() = default;
  SmallList(std::initializer_list<T> items) {
    for (const T& item : items) push_back(item);
  }

  // For host code only. Throws if the list is full.
  void push_back(T item) {
    if (size_ == Capacity) {
      throw std::length_error("a SmallList has room for " + std::to_string(Capacity) + " items");
    }
    items_[size_++] = item;
  }

  OPGRAFT_HD int64_t size() const { return size_; }
  OPGRAFT_HD bool empty() const { return size_ == 0; }
  OPGRAFT_HD const T& operator[](int64_t index) const { return items_[index]; }
  OPGRAFT_HD const T* begin() const { return items_; }
  OPGRAFT_HD const T* end() const { return items_ + size_; }

 private:
  T items_[Capacity] = {};
  int32_t size_ = 0;
};

}  // namespace opgraft
