// Element types, and the type lists with which an op declares the ones it supports.
#pragma once

#include <opgraft/abi.h>
#include <opgraft/portable.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

namespace opgraft {

template <class To, class From>
OPGRAFT_HD To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof to);
  return to;
}

namespace detail {

// IEEE fp16. The host conversions are branch-free, so that loops over them vectorise.
struct Binary16 {
  OPGRAFT_HD static float widen(uint16_t bits) {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
#else
    const uint32_t magnitude = bits & 0x7fffU;
    const uint32_t rebias = magnitude >= 0x7c00U ? 224U << 23 : 112U << 23;
    const auto subnormal = bit_cast<uint32_t>(float(int32_t(magnitude)) * 0x1p-24F);
    const uint32_t wide = magnitude < 0x400U ? subnormal : (magnitude << 13) + rebias;
    return bit_cast<float>(wide | (bits & 0x8000U) << 16);
#endif
  }

  OPGRAFT_HD static uint16_t narrow(float value) {
#ifdef __CUDA_ARCH__
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffffU;
    const uint32_t normal = (magnitude - (112U << 23) + 0xfffU + (magnitude >> 13 & 1U)) >> 13;
    // Adding 0.5 makes the hardware round to a multiple of 2^-24, the subnormals' spacing.
    const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5F) - 0x3f000000U;
    const uint32_t finite = magnitude < 113U << 23 ? subnormal : normal;
    const uint32_t beyond = magnitude > 0x7f800000U ? 0x7e00U : 0x7c00U;
    return uint16_t((magnitude < 143U << 23 ? finite : beyond) | (bits >> 16 & 0x8000U));
#endif
  }
};

struct Brain16 {
  OPGRAFT_HD static float widen(uint16_t bits) { return bit_cast<float>(uint32_t{bits} << 16); }

  OPGRAFT_HD static uint16_t narrow(float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    uint16_t bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
#else
    const auto bits = bit_cast<uint32_t>(value);
    const uint32_t rounded = (bits + 0x7fffU + (bits >> 16 & 1U)) >> 16;
    return uint16_t((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U : rounded);
#endif
  }
};

// A storage type: arithmetic on it happens in float.
template <class Format>
struct Float16 {
  uint16_t bits;

  Float16() = default;
  OPGRAFT_HD explicit Float16(float value) : bits(Format::narrow(value)) {}
  OPGRAFT_HD Float16& operator=(float value) {
    bits = Format::narrow(value);
    return *this;
  }
  OPGRAFT_HD operator float() const { return Format::widen(bits); }
};

}  // namespace detail

// Laid out as CUDA's __half and __nv_bfloat16, but the same types under every compiler.
using half = detail::Float16<detail::Binary16>;
using bfloat16 = detail::Float16<detail::Brain16>;

template <class T>
constexpr int32_t dtype_of() {
  if constexpr (std::is_same_v<T, float>) return OPGRAFT_FLOAT32;
  if constexpr (std::is_same_v<T, half>) return OPGRAFT_FLOAT16;
  if constexpr (std::is_same_v<T, bfloat16>) return OPGRAFT_BFLOAT16;
  if constexpr (std::is_same_v<T, double>) return OPGRAFT_FLOAT64;
  if constexpr (std::is_same_v<T, int8_t>) return OPGRAFT_INT8;
  if constexpr (std::is_same_v<T, uint8_t>) return OPGRAFT_UINT8;
  if constexpr (std::is_same_v<T, int32_t>) return OPGRAFT_INT32;
  if constexpr (std::is_same_v<T, int64_t>) return OPGRAFT_INT64;
  if constexpr (std::is_same_v<T, bool>) return OPGRAFT_BOOL;
  return 0;
}

// The template arguments that an op's kernels are built for. With two type variables, each entry
// is itself a list: Types<Types<half, half>, Types<half, float>>.
template <class...>
struct Types {};

using Floats = Types<float, half, bfloat16>;

// Floating-point data, with coordinates of the same type or of fp32.
using FloatsWithCoordinates = Types<Types<float, float>, Types<half, half>, Types<half, float>,
                                    Types<bfloat16, bfloat16>, Types<bfloat16, float>>;

}  // namespace opgraft
