// Gives each block a run of intervals that are about equal work. Neighbouring cells read the same
// rows of features, so these then stay in the L1 cache.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::bev {

// An interval is as much work as this many more points.
inline constexpr int64_t kIntervalCost = 8;
inline constexpr int kProbes = 256;

// The work before an interval, if they are in the order of their points. Padding comes last.
template <class T, class Index>
__device__ int64_t work_before(const Problem<T, Index>& p, int index) {
  const Interval span = p.span(index);
  return (span.begin < span.end ? span.begin : p.points) + kIntervalCost * index;
}

// Searches for both ends at once, each with `kProbes` threads. More work never leads to an earlier
// interval, so in any other order too, each interval goes to exactly one block.
template <class T, class Index>
__device__ Interval find_portion(const Problem<T, Index>& p, int64_t work_per_block) {
  const int side = threadIdx.x / kProbes;
  const int64_t wanted = work_per_block * (blockIdx.x + side);
  Interval found{};
  int limit = p.intervals;
  for (int open = p.intervals; open > 0;) {
    const int stride = divide_up(open, kProbes);
    const int low = side == 0 ? found.begin : found.end;
    const int probe = (threadIdx.x % kProbes + 1) * stride - 1;
    const bool is_before = side < 2 && probe < limit - low && work_before(p, low + probe) < wanted;
    found.begin += stride * __syncthreads_count(is_before && side == 0);
    found.end += stride * __syncthreads_count(is_before && side == 1);
    open = stride - 1;
    limit = ::min(limit, (side == 0 ? found.begin : found.end) + open);
  }
  return found;
}

}  // namespace opgraft::bev
