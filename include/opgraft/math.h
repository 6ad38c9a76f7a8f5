// Functions for both devices that, unlike the C library's, let a CPU loop vectorise.
#pragma once

#include <opgraft/dtype.h>

#include <cmath>

namespace opgraft {

// Within 2 units in the last place.
OPGRAFT_HD inline float exponential(float x) {
#ifdef __CUDA_ARCH__
  return expf(x);
#else
  // e^x = 2^k e^r with |r| <= ln(2) / 2. The bounds give 0 and infinity, and let NaN through.
  x = x < -104.0F ? -104.0F : x;
  x = x > 89.0F ? 89.0F : x;
  constexpr float kRounder = 0x1.8p23F;
  const float shifted = x * 1.44269504F + kRounder;
  const float k = shifted - kRounder;
  const float r = x - k * 0.693359375F + k * 2.12194440e-4F;
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  // 2^k in two factors, since k reaches past the exponents of normal numbers.
  const uint32_t biased = bit_cast<uint32_t>(shifted) - bit_cast<uint32_t>(kRounder) + 254U;
  const uint32_t first = biased >> 1;
  return series * bit_cast<float>(first << 23) * bit_cast<float>((biased - first) << 23);
#endif
}

OPGRAFT_HD inline float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + exponential(-x));  // 2 units in the last place.
#else
  return 1.0F / (1.0F + exponential(-x));
#endif
}

}  // namespace opgraft
