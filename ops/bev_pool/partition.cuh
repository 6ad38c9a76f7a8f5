// Load balancing across blocks: each gets a range of consecutive intervals with about the same
// amount of work. Neighbouring cells read the same rows of features, which then stay in the L1
// cache.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::bev {

inline constexpr int kProbes = CudaTuning::kSearchThreads;

// The total work of the intervals before `index`, assuming that intervals are sorted by their first
// point. Empty intervals count as padding at the end.
template <class T, class Index>
__device__ int64_t work_before(const Problem<T, Index>& p, int index) {
  const Interval span = p.span(index);
  return (span.begin < span.end ? span.begin : p.points) + CudaTuning::kIntervalCost * index;
}

// Finds this block's range of intervals, with `kProbes` threads searching for each end. The result
// of a search never decreases as the target work grows, so each interval goes to exactly one block
// even if the intervals are not sorted.
template <class T, class Index>
__device__ Interval find_block_range(const Problem<T, Index>& p, int64_t work_per_block) {
  const int side = threadIdx.x / kProbes;
  const int64_t target_work = work_per_block * (blockIdx.x + side);
  Interval found{};
  int limit = p.intervals;
  for (int remaining = p.intervals; remaining > 0;) {
    const int stride = divide_up(remaining, kProbes);
    const int low = side == 0 ? found.begin : found.end;
    const int probe = (threadIdx.x % kProbes + 1) * stride - 1;
    const bool is_before =
        side < 2 && probe < limit - low && work_before(p, low + probe) < target_work;
    found.begin += stride * __syncthreads_count(is_before && side == 0);
    found.end += stride * __syncthreads_count(is_before && side == 1);
    remaining = stride - 1;
    limit = ::min(limit, (side == 0 ? found.begin : found.end) + remaining);
  }
  return found;
}

}  // namespace opgraft::bev
