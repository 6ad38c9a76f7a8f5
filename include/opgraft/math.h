// Functions for both devices that, unlike the C library's, let a CPU loop vectorise.
#pragma once

#include <opgraft/dtype.h>

#include <cmath>

namespace opgraft {
namespace detail {

// Range reduction: x = k ln(2) + r with |r| <= ln(2) / 2, so that e^x = 2^k e^r.
struct Reduced {
  float r;
  uint32_t exponent;  // k + bias in its lowest 9 bits.

  Reduced(float x, int bias) {
    const float rounder = 0x1.8p23F + float(bias);
    const float shifted = x * 1.44269504F + rounder;
    const float k = shifted - rounder;
    r = x - k * 0.693359375F + k * 2.12194440e-4F;
    exponent = bit_cast<uint32_t>(shifted);
  }
};

}  // namespace detail

// e^x, accurate to 2 ulp.
OPGRAFT_HD inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // Clamps so that a NaN stays NaN.
  x = x < -104.0F ? -104.0F : x;
  x = x > 89.0F ? 89.0F : x;
  const auto [r, exponent] = detail::Reduced(x, 254);
  float power = 1.0F / 5040;
  power = power * r + 1.0F / 720;
  power = power * r + 1.0F / 120;
  power = power * r + 1.0F / 24;
  power = power * r + 1.0F / 6;
  power = power * r + 0.5F;
  power = power * r + 1.0F;
  power = power * r + 1.0F;
  // 2^k is applied as two factors, since k can exceed the exponent range of normal floats.
  const uint32_t both = exponent & 511U;
  const uint32_t first = both >> 1;
  return power * bit_cast<float>(first << 23) * bit_cast<float>((both - first) << 23);
#endif
}

// Subnormal results may be flushed to 0.
OPGRAFT_HD inline float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + exponential(-x));  // Accurate to 2 ulp.
#else
  // With |x| clamped to 88, 2^(k + 1) overflows to infinity for negative x, and is still a normal
  // float for positive x.
  const float size = std::abs(x) > 88.0F ? 88.0F : std::abs(x);
  const auto [r, exponent] = detail::Reduced(std::copysign(size, -x), 128);
  // The Pade approximant of e^r is (even + odd) / (even - odd). Its division merges with the
  // sigmoid's, so there is only one.
  const float even = r * r * 0.1F + 1.0F;
  const float odd = r * (r * r * (1.0F / 120) + 0.5F);
  const float below = 2 * (even - odd);
  return below / (below + (even + odd) * bit_cast<float>(exponent << 23));
#endif
}

// Ceiling division, for count >= 0 and divisor > 0.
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
