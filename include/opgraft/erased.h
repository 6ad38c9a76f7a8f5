// Inputs whose type a kernel tests at run time. Coordinates and indices are read too rarely to be
// worth a copy of the kernel for each of their types.
#pragma once

#include <opgraft/view.h>

namespace opgraft {

// Numbers of the type T or of fp32.
template <class T>
class FloatsOr {
 public:
  FloatsOr() = default;
  template <class U, int Rank>
  FloatsOr(const View<const U, Rank>& view)
      : data_(view.data()), is_fp32_(std::is_same_v<U, float>) {
    static_assert(std::is_same_v<U, T> || std::is_same_v<U, float>);
  }

  OPGRAFT_HD bool is_fp32() const { return sizeof(T) == 4 || is_fp32_; }
  OPGRAFT_HD float operator[](int64_t index) const { return value(bits(index)); }

  OPGRAFT_HD FloatsOr from(int64_t index) const {
    FloatsOr rest = *this;
    rest.data_ = static_cast<const char*>(data_) + index * (is_fp32() ? 4 : 2);
    return rest;
  }

  // In two halves, for a CUDA kernel that has work to do while a load is under way.
  OPGRAFT_HD uint32_t bits(int64_t index) const {
    if (is_fp32()) return bit_cast<uint32_t>(static_cast<const float*>(data_)[index]);
    return static_cast<const uint16_t*>(data_)[index];
  }
  OPGRAFT_HD float value(uint32_t bits) const {
    if constexpr (sizeof(T) == 2) {
      if (!is_fp32_) return bit_cast<T>(uint16_t(bits));
    }
    return bit_cast<float>(bits);
  }

 private:
  const void* data_ = nullptr;
  bool is_fp32_ = true;
};

// Integers of 32 or 64 bits.
class Indices {
 public:
  Indices() = default;
  template <class U, int Rank>
  Indices(const View<const U, Rank>& view) : data_(view.data()), is_wide_(sizeof(U) == 8) {
    static_assert(std::is_same_v<U, int32_t> || std::is_same_v<U, int64_t>);
  }

  OPGRAFT_HD int64_t operator[](int64_t index) const {
    if (is_wide_) return static_cast<const int64_t*>(data_)[index];
    return static_cast<const int32_t*>(data_)[index];
  }

 private:
  const void* data_ = nullptr;
  bool is_wide_ = false;
};

}  // namespace opgraft
