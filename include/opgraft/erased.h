// Type-erased inputs, whose element type a kernel tests at run time. Coordinates and indices are
// read too rarely to justify instantiating a kernel for each of their types.
#pragma once

#include <opgraft/view.h>

namespace opgraft {

// An input whose elements are either T or fp32.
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

  // `U` must be the actual element type, or an array of it.
  template <class U>
  OPGRAFT_HD const U* as() const {
    return static_cast<const U*>(data_);
  }

  // `operator[]` split into the load and the conversion, so that a CUDA kernel can do other work
  // while the load is in flight.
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

  // The same for the elements `2 * index` and `2 * index + 1`, in one load. This requires
  // `is_pair_aligned()`.
  bool is_pair_aligned() const {
    return reinterpret_cast<uintptr_t>(data_) % (is_fp32() ? 8 : 4) == 0;
  }
  bool holds_pairs() const { return is_pair_aligned(); }  // An alias.
  OPGRAFT_HD uint64_t pair_bits(int64_t index) const {
    if (is_fp32()) return static_cast<const uint64_t*>(data_)[index];
    return static_cast<const uint32_t*>(data_)[index];
  }
  OPGRAFT_HD float value(uint64_t pair, int which) const {
    return value(is_fp32() ? uint32_t(pair >> 32 * which) : uint32_t(pair) >> 16 * which);
  }

 private:
  const void* data_ = nullptr;
  bool is_fp32_ = true;
};

// An input whose elements are either int32 or int64.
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
