// Nearest neighbour to twice the height and width, as in every feature pyramid: a plain copy.
#pragma once

#include "cpu_memory.h"

namespace opgraft::resize {

template <class T>
void double_row(const T* __restrict in, int pixels, int64_t channels, T* __restrict out) {
  if (channels == 1) {
    for (int64_t i = 0; i < pixels; ++i) out[2 * i] = out[2 * i + 1] = in[i];
    return;
  }
  for (int x = 0; x < pixels; ++x, in += channels, out += 2 * channels) {
    for (int64_t c = 0; c < channels; ++c) out[c] = out[channels + c] = in[c];
  }
}

template <class T>
void run_doubling(const Cpu& ctx, const Geometry& g, const T* x, T* y) {
  // The compiler vectorises copies of integers, but not of structs.
  using Bits = std::conditional_t<sizeof(T) == 4, T, uint16_t>;
  const int64_t length = g.in_row();
  const int64_t grain = CpuTuning::kElementsPerTask / (2 * length) + 1;
  ctx.parallel_for(g.planes * g.height.out, grain, [&](int64_t begin, int64_t end) {
    vectorized([&] {
      Prefetcher reading;
      Prefetcher writing;
      for (int64_t row = begin; row < end; ++row) {
        const Bits* in = reinterpret_cast<const Bits*>(x) + row / 2 * length;
        Bits* out = reinterpret_cast<Bits*>(y) + row * 2 * length;
        reading.advance_to(in + length);
        writing.advance_to(out + 2 * length);
        double_row(in, g.width.in, g.channels, out);
      }
    });
  });
}

}  // namespace opgraft::resize
