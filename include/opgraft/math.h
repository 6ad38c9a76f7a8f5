// Functions for both devices that, unlike the C library's, let a CPU loop vectorise.
#pragma once

#include <opgraft/dtype.h>

#include <cmath>

namespace opgraft {
namespace detail {

// x as k ln(2) + r, with |r| <= ln(2) / 2, so that e^x is 2^k e^r.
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

// Within 2 units in the last place.
OPGRAFT_HD inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // The bounds let NaN through.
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
  // 2^k in two factors, since k reaches past the exponents of normal numbers.
  const uint32_t both = exponent & 511U;
  const uint32_t first = both >> 1;
  return power * bit_cast<float>(first << 23) * bit_cast<float>((both - first) << 23);
#endif
}

// Results below the normal numbers may become 0.
OPGRAFT_HD inline float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + exponential(-x));  // 2 units in the last place.
#else
  // At this bound 2^(k + 1) is infinite on one side, and still normal on the other.
  const float size = std::abs(x) > 88.0F ? 88.0F : std::abs(x);
  const auto [r, exponent] = detail::Reduced(std::copysign(size, -x), 128);
  // e^r is (even + odd) / (even - odd), its Pade approximant, which shares the sigmoid's division.
  const float even = r * r * 0.1F + 1.0F;
  const float odd = r * (r * r * (1.0F / 120) + 0.5F);
  const float below = 2 * (even - odd);
  return below / (below + (even + odd) * bit_cast<float>(exponent << 23));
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
