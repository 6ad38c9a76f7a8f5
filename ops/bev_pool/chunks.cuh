// Load balancing within a block. Cells near a camera have hundreds of points, while most cells have
// a few. So a block cuts its intervals into short chunks, and each group of lanes processes the
// same number of consecutive chunks.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::bev {

inline constexpr int kThreads = CudaTuning::kBlockThreads;
// The lanes in a group. Each loads the indices of one point of a chunk.
inline constexpr int kLanes = CudaTuning::kChunkPoints;
inline constexpr int kGroups = kThreads / kLanes;
static_assert(kLanes == 8, "IntervalTable::slot_of is an 8-ary search");

__device__ inline int lane_in_group() { return threadIdx.x % kLanes; }
__device__ inline int group() { return threadIdx.x / kLanes; }
__device__ inline int chunks_of(int points) { return divide_up(points, kLanes); }

// The intervals that a block is working on, at most one per thread, in shared memory.
struct IntervalTable {
  Interval spans[kThreads];
  // The inclusive prefix sum of the intervals' chunk counts. It has 64 bits because intervals may
  // overlap.
  int64_t chunk_ends[kThreads];
  int64_t warp_totals[kWarp];
  int size;

  __device__ void fill(Interval span, int count) {
    const int warp = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    const bool warp_has_intervals = warp * kWarp < count;
    const int64_t within =
        warp_has_intervals ? warp_inclusive_sum<int64_t>(chunks_of(span.end - span.begin)) : 0;
    if (lane == kWarp - 1) warp_totals[warp] = within;
    __syncthreads();
    if (warp_has_intervals) {
      const int64_t before = warp_inclusive_sum<int64_t>(lane < warp ? warp_totals[lane] : 0);
      spans[threadIdx.x] = span;
      chunk_ends[threadIdx.x] = __shfl_sync(~0U, before, kWarp - 1) + within;
      if (threadIdx.x == 0) size = count;
    }
    __syncthreads();
  }

  __device__ int64_t chunks() const { return chunk_ends[size - 1]; }

  // The slot of the interval that contains `chunk`, which must be less than `chunks()`. The lanes
  // of a group search together, with one probe each per round.
  __device__ int slot_of(int64_t chunk) const {
    const int first_lane = threadIdx.x % kWarp - lane_in_group();
    int slot = 0;
    for (int step = size > 512 ? 512 : size > 64 ? 64 : 8; step > 0; step /= kLanes) {
      const int probe = ::min(slot + (lane_in_group() + 1) * step, size) - 1;
      slot += step * __popc(__ballot_sync(~0U, chunk_ends[probe] <= chunk) >> first_lane & 0xff);
    }
    return slot;
  }
};

struct Chunk {
  Point point{0, -1};  // The point that this lane loads.
  int cell = -1;
  bool ends_interval = false;  // Whether this is the last chunk of its interval.
};

// Iterates over the chunks of one group of lanes. Past the end of the table, it gives empty chunks.
class ChunkIterator {
 public:
  __device__ ChunkIterator(const IntervalTable& table, int chunks_per_group) : table_(table) {
    const int64_t first = int64_t{group()} * chunks_per_group;
    left_ = int(::max(::min(table.chunks() - first, int64_t{chunks_per_group}), int64_t{0}));
    slot_ = table.slot_of(left_ > 0 ? first : -1);
    if (left_ == 0) return;
    span_ = table.spans[slot_];
    at_ = span_.begin + kLanes * int(first - (slot_ > 0 ? table.chunk_ends[slot_ - 1] : 0));
  }

  __device__ bool is_within_interval() const { return at_ > span_.begin; }
  __device__ int chunks_left_in_interval() const { return chunks_of(::max(span_.end - at_, 0)); }

  template <class T, class Index>
  __device__ Chunk next(const Problem<T, Index>& p) {
    Chunk chunk;
    if (left_ == 0) return chunk;
    while (at_ >= span_.end) {
      span_ = table_.spans[++slot_];
      at_ = span_.begin;
    }
    // The index is clamped instead of tested, so that all three loads are in flight at once.
    const Point point = p.point(::min(at_ + lane_in_group(), span_.end - 1));
    chunk.cell = p.cell_at(span_.begin);
    if (at_ + lane_in_group() < span_.end) chunk.point = point;
    at_ += kLanes;
    --left_;
    chunk.ends_interval = at_ >= span_.end;
    return chunk;
  }

 private:
  const IntervalTable& table_;
  Interval span_{};
  int slot_;
  int at_ = 0;
  int left_;
};

}  // namespace opgraft::bev
