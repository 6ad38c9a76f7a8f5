// Functions for both devices that, unlike the C library's, let a CPU loop vectorise.
#pragma once

#include <opgraft/dtype.h>

#include <cmath>

namespace opgraft {
namespace detail {

// e^x as 2^k e^r, with |r| <= ln(2) / 2.
struct PowerOfE {
  float fraction;     // e^r
  uint32_t exponent;  // k + bias in its lowest 9 bits.

  PowerOfE(float x, float lowest, int bias) {
    // The bounds let NaN through.
    x = x < lowest ? lowest : x;
    x = x > 89.0F ? 89.0F : x;
    const float rounder = 0x1.8p23F + float(bias);
    const float shifted = x * 1.44269504F + rounder;
    const float k = shifted - rounder;
    const float r = x - k * 0.693359375F + k * 2.12194440e-4F;
    fraction = 1.0F / 5040;
    fraction = fraction * r + 1.0F / 720;
    fraction = fraction * r + 1.0F / 120;
    fraction = fraction * r + 1.0F / 24;
    fraction = fraction * r + 1.0F / 6;
    fraction = fraction * r + 0.5F;
    fraction = fraction * r + 1.0F;
    fraction = fraction * r + 1.0F;
    exponent = bit_cast<uint32_t>(shifted);
  }
};

}  // namespace detail

// Within 2 units in the last place.
OPGRAFT_HD inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // 2^k in two factors, since k reaches past the exponents of normal numbers.
  const detail::PowerOfE power(x, -104.0F, 254);
  const uint32_t both = power.exponent & 511U;
  const uint32_t first = both >> 1;
  return power.fraction * bit_cast<float>(first << 23) * bit_cast<float>((both - first) << 23);
#endif
}

// Results below the normal numbers become 0.
OPGRAFT_HD inline float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + exponential(-x));  // 2 units in the last place.
#else
  const detail::PowerOfE power(-x, -80.0F, 127);
  return 1.0F / (1.0F + power.fraction * bit_cast<float>(power.exponent << 23));
#endif
}

// For count >= 0 and divisor > 0.
template <class Int>
OPGRAFT_HD constexpr Int divide_up(Int count, int divisor) {
  using Unsigned = std::make_unsigned_t<Int>;
  return Int((Unsigned(count) + divisor - 1) / divisor);
}

template <class Int>
OPGRAFT_HD constexpr Int round_up(Int count, int divisor) {
  return divide_up(count, divisor) * divisor;
}

}  // namespace opgraft
