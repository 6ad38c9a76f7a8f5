// The CPU kernel. It keeps a cell's sums in SIMD registers while it loops over the cell's points.
#include <opgraft/simd.h>

#include <algorithm>

#include "problem.h"
#include "tuning.h"

namespace opgraft::bev {
namespace {

// Sums `Lanes * Vectors` channels at a time from `channel` on, while that many remain. Returns the
// first channel that is left.
template <int Lanes, int Vectors, class T, class Index>
int pool_channels(const Problem<T, Index>& p, const Interval& span, int cell, int channel) {
  for (; channel + Lanes * Vectors <= p.channels; channel += Lanes * Vectors) {
    Vector<Lanes> sums[Vectors]{};
    for (int index = span.begin; index < span.end; ++index) {
      const Point at = p.point(index);
      if (at.row < 0) continue;
      const float weight = p.depth[at.depth];
      for (int v = 0; v < Vectors; ++v) {
        Vector<Lanes> values;
        values.load(p.features + int64_t{at.row} * p.channels + channel + v * Lanes);
        sums[v].lanes += weight * values.lanes;
      }
    }
    for (int v = 0; v < Vectors; ++v)
      sums[v].store(p.y + int64_t{cell} * p.channels + channel + v * Lanes);
  }
  return channel;
}

}  // namespace

template <class T, class Index>
void pool(const Cpu& ctx, const Problem<T, Index>& p) {
  ctx.parallel_for(int64_t{p.cells} * p.channels, CpuTuning::kClearGrain,
                   [&](int64_t begin, int64_t end) { std::fill(p.y + begin, p.y + end, T(0)); });
  ctx.parallel_for(p.intervals, CpuTuning::kIntervalGrain, [&](int64_t begin, int64_t end) {
    with_best_lanes([&](auto lanes) {
      for (auto index = int(begin); index < end; ++index) {
        const Interval span = p.span(index);
        const int cell = p.cell_of(span);
        if (cell < 0) continue;
        int channel = pool_channels<lanes, CpuTuning::kChannelsPerPass / lanes>(p, span, cell, 0);
        channel = pool_channels<lanes, 1>(p, span, cell, channel);
        for (; channel < p.channels; ++channel) p.pool_channel(span, cell, channel);
      }
    });
  });
}

template void pool(const Cpu&, const Problem<float, int32_t>&);
template void pool(const Cpu&, const Problem<float, int64_t>&);
template void pool(const Cpu&, const Problem<half, int32_t>&);
template void pool(const Cpu&, const Problem<half, int64_t>&);
template void pool(const Cpu&, const Problem<bfloat16, int32_t>&);
template void pool(const Cpu&, const Problem<bfloat16, int64_t>&);

}  // namespace opgraft::bev
