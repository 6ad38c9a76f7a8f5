// Maps the elements of every type to unsigned keys of the same order. Kernels are then compiled
// once for each width of element, and only ever sort keys in ascending order.
#pragma once

#include <opgraft/dtype.h>

namespace opgraft::sorting {

// An element type, as far as its order goes.
struct Format {
  int bytes;
  uint32_t infinity;  // The bits of +inf, or 0 for a signed integer.

  template <class T>
  static constexpr Format of() {
    if constexpr (std::is_same_v<T, float>) return {4, 0x7f800000U};
    if constexpr (std::is_same_v<T, half>) return {2, 0x7c00U};
    if constexpr (std::is_same_v<T, bfloat16>) return {2, 0x7f80U};
    return {sizeof(T), 0};
  }

  // Calls `body` with a zero of the unsigned type of this width.
  template <class Body>
  void with_bits(const Body& body) const {
    if (bytes == 2) return body(uint16_t{});
    if (bytes == 4) return body(uint32_t{});
    body(uint64_t{});
  }
};

// As in PyTorch, -0 equals 0, and all NaNs tie above infinity.
template <class Bits>
class Encoding {
 public:
  using Key = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;

  OPGRAFT_HD Encoding(Format format, bool descending)
      : infinity_(format.infinity), flip_(descending ? 2 * kSign - 1 : 0) {}

  OPGRAFT_HD Key encode(Bits bits) const {
    const Key magnitude = bits & (kSign - 1);
    const Key number = bits & kSign ? kSign - magnitude : kSign + magnitude;
    const Key real = magnitude > infinity_ ? nan() : number;
    return (is_float() ? real : bits ^ kSign) ^ flip_;
  }

  OPGRAFT_HD bool is_nan(Key key) const { return is_float() && (key ^ flip_) == nan(); }

  // A key has lost the sign of a zero and the payload of a NaN.
  OPGRAFT_HD bool can_decode(Key key) const {
    return !is_float() || ((key ^ flip_) != kSign && !is_nan(key));
  }

  OPGRAFT_HD Bits decode(Key key) const {
    key ^= flip_;
    return Bits(is_float() && key < kSign ? 2 * kSign - key : key ^ kSign);
  }

 private:
  static constexpr Key kSign = Key{1} << (8 * sizeof(Bits) - 1);

  OPGRAFT_HD bool is_float() const { return sizeof(Bits) < 8 && infinity_ != 0; }
  OPGRAFT_HD Key nan() const { return kSign + infinity_ + 1; }

  Key infinity_;
  Key flip_;
};

// A key and its position before the sort, aligned so that one access moves both.
template <class Key>
struct alignas(2 * sizeof(Key)) Entry {
  Key key;
  int position;
};

}  // namespace opgraft::sorting
