// Copies planes to channels-last on the CPU, where a pixel's channels then fill vectors.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/math.h>

#include <algorithm>

namespace opgraft {

template <class T>
void interleave(const Cpu& ctx, const T* from, T* to, int64_t images, int channels, int pixels) {
  constexpr int kSide = 16;
  constexpr int kPixels = 256;
  const int64_t across = divide_up(pixels, kPixels);
  ctx.parallel_for(images * across, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      const int64_t image = index / across * channels * pixels;
      const int64_t first = index % across * kPixels;
      const int64_t last = std::min<int64_t>(first + kPixels, pixels);
      for (int64_t plane = 0; plane < channels; plane += kSide) {
        const int64_t planes = std::min<int64_t>(kSide, channels - plane);
        for (int64_t pixel = first; pixel < last; ++pixel) {
          const T* source = from + image + plane * pixels + pixel;
          T* target = to + image + pixel * channels + plane;
          for (int64_t c = 0; c < planes; ++c) target[c] = source[c * pixels];
        }
      }
    }
  });
}

}  // namespace opgraft
