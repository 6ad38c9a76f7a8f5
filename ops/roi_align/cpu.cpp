// The CPU kernel. It reads channels-last maps, so that a sample's channels fill vectors.
#include <opgraft/transpose.h>

#include "problem.h"

namespace opgraft::roi {
namespace {

// Where N does not divide the channels, the last run overlaps the one before it.
template <Mode kMode, int N, class T>
void align_box(const Problem<T>& p, int box) {
  const Region region = p.region(box);
  const Map<T>& map = p.maps[region.level];
  const int64_t stride = p.y_channels_last ? 1 : p.bins();
  for (int next = 0; next < p.channels; next += N) {
    const int first = std::min(next, p.channels - N);
    const T* x = map.data + int64_t{region.image} * map.pixels() * p.channels + first;
    const auto load = [&](int64_t pixel, float* values) {
#pragma GCC unroll 1
      for (int c = 0; c < N; ++c) values[c] = x[pixel * p.channels + c];
    };
    for (int bin = 0; bin < p.bins(); ++bin) {
      float results[N];
      p.template pool<kMode, N>(region, bin / p.columns, bin % p.columns, load, results);
      T* y = &p.y_at(box, first, bin);
      for (int c = 0; c < N; ++c) y[c * stride] = results[c];
    }
  }
}

}  // namespace

template <class T>
void align(const Cpu& ctx, Problem<T> p) {
  constexpr int kRun = 32;
  if (p.channels < kRun || !(p.x_channels_last || p.interleaves())) return align_generally(ctx, p);
  for (int level = 0; level < p.levels && !p.x_channels_last; ++level) {
    Map<T>& map = p.maps[level];
    T* copy = ctx.scratch<T>(int64_t{p.images} * p.channels * map.pixels());
    interleave(ctx, map.data, copy, p.images, p.channels, map.pixels());
    map.data = copy;
  }
  ctx.parallel_for(p.boxes, 4, [&](int64_t begin, int64_t end) {
    with_mode(p.mode, [&](auto mode) {
      vectorized([&] {
        for (auto box = int(begin); box < end; ++box)
          align_box<decltype(mode)::value, kRun>(p, box);
      });
    });
  });
}

template void align(const Cpu&, Problem<float>);
template void align(const Cpu&, Problem<half>);
template void align(const Cpu&, Problem<bfloat16>);

}  // namespace opgraft::roi
