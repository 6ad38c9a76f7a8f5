// The CPU kernel: the channels of a head are the lanes of a few vectors.
#include <opgraft/simd.h>

#include <algorithm>

#include "problem.h"

namespace opgraft::attention {
namespace {

constexpr int kProductsPerTask = 1 << 18;

template <class T>
struct Tap {
  float weight;
  const T* channels;
};

// Does as many runs of `Vectors` vectors as fit from `channel` on, and returns where it stopped.
template <int Lanes, int Vectors, class T>
int blend(const Tap<T>* taps, size_t count, int channel, int depth, T* y) {
  for (; channel + Lanes * Vectors <= depth; channel += Lanes * Vectors) {
    Vector<Lanes> sums[Vectors]{};
    for (size_t tap = 0; tap < count; ++tap) {
      for (int v = 0; v < Vectors; ++v) {
        Vector<Lanes> values;
        values.load(taps[tap].channels + channel + v * Lanes);
        sums[v].lanes += taps[tap].weight * values.lanes;
      }
    }
    for (int v = 0; v < Vectors; ++v) sums[v].store(y + channel + v * Lanes);
  }
  return channel;
}

// Listing the taps first lets their cache misses overlap.
template <int Lanes, class T>
void attend_item(const Problem<T>& p, int item, Tap<T>* taps) {
  size_t count = 0;
  p.for_each_tap(item, [&](float weight, const T* channels) {
    __builtin_prefetch(channels);
    __builtin_prefetch(channels + p.depth - 1);
    taps[count++] = {weight, channels};
  });
  T* y = p.y + int64_t{item} * p.depth;
  int channel = blend<Lanes, 32 / Lanes>(taps, count, 0, p.depth, y);
  channel = blend<Lanes, 1>(taps, count, channel, p.depth, y);
  channel = blend<4, 1>(taps, count, channel, p.depth, y);
  for (; channel < p.depth; ++channel) {
    float sum = 0;
    for (size_t tap = 0; tap < count; ++tap) sum += taps[tap].weight * taps[tap].channels[channel];
    y[channel] = sum;
  }
}

}  // namespace

template <class T>
void attend(const Cpu& ctx, const Problem<T>& p) {
  const int64_t products = 4 * int64_t{std::max(p.points, 1)} * p.depth;
  const int64_t grain = std::max<int64_t>(kProductsPerTask / products, 1);
  ctx.parallel_for(p.items(), grain, [&](int64_t begin, int64_t end) {
    std::vector<Tap<T>> taps(4 * size_t(p.points));
    with_best_lanes([&](auto lanes) {
      for (int64_t item = begin; item < end; ++item) attend_item<lanes>(p, int(item), taps.data());
    });
  });
}

template void attend(const Cpu&, const Problem<float>&);
template void attend(const Cpu&, const Problem<half>&);
template void attend(const Cpu&, const Problem<bfloat16>&);

}  // namespace opgraft::attention
