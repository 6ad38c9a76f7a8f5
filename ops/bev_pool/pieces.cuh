// Cells near a camera have hundreds of points, and most have a few. So a block cuts its intervals
// into short pieces, and each group of lanes walks an equal run of them.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::bev {

inline constexpr int kThreads = 768;
inline constexpr int kLanes = 8;  // Of a group. Each fetches one point of a piece.
inline constexpr int kGroups = kThreads / kLanes;

__device__ inline int member() { return threadIdx.x % kLanes; }
__device__ inline int group() { return threadIdx.x / kLanes; }
__device__ inline int pieces_of(int points) { return divide_up(points, kLanes); }

// The intervals that a block has in hand, at most one from each thread.
struct Table {
  Interval spans[kThreads];
  int64_t through[kThreads];  // The pieces up to and with an interval's. Intervals may overlap.
  int64_t of_warp[kWarp];
  int size;

  __device__ void fill(Interval span, int count) {
    const int warp = threadIdx.x / kWarp;
    const int lane = threadIdx.x % kWarp;
    const bool has_some = warp * kWarp < count;
    const int64_t within =
        has_some ? warp_inclusive_sum<int64_t>(pieces_of(span.end - span.begin)) : 0;
    if (lane == kWarp - 1) of_warp[warp] = within;
    __syncthreads();
    if (has_some) {
      const int64_t before = warp_inclusive_sum<int64_t>(lane < warp ? of_warp[lane] : 0);
      spans[threadIdx.x] = span;
      through[threadIdx.x] = __shfl_sync(~0U, before, kWarp - 1) + within;
      if (threadIdx.x == 0) size = count;
    }
    __syncthreads();
  }

  __device__ int64_t pieces() const { return through[size - 1]; }

  // The lanes of a group search together. `piece` must be less than `pieces()`.
  __device__ int slot_of(int64_t piece) const {
    const int first_lane = threadIdx.x % kWarp - member();
    int slot = 0;
    for (int step = size > 512 ? 512 : size > 64 ? 64 : 8; step > 0; step /= kLanes) {
      const int probe = ::min(slot + (member() + 1) * step, size) - 1;
      slot += step * __popc(__ballot_sync(~0U, through[probe] <= piece) >> first_lane & 0xff);
    }
    return slot;
  }
};

struct Piece {
  Point point{0, -1};  // This lane's.
  int cell = -1;
  bool closes = false;  // Whether its interval ends with it.
};

// A group's way through its run of pieces. Past the table's end they are empty.
class Cursor {
 public:
  __device__ Cursor(const Table& table, int run) : table_(table) {
    const int64_t first = int64_t{group()} * run;
    left_ = int(::max(::min(table.pieces() - first, int64_t{run}), int64_t{0}));
    slot_ = table.slot_of(left_ > 0 ? first : -1);
    if (left_ == 0) return;
    span_ = table.spans[slot_];
    at_ = span_.begin + kLanes * int(first - (slot_ > 0 ? table.through[slot_ - 1] : 0));
  }

  __device__ bool is_within_interval() const { return at_ > span_.begin; }
  __device__ int pieces_to_close() const { return pieces_of(::max(span_.end - at_, 0)); }

  template <class T, class Index>
  __device__ Piece next(const Problem<T, Index>& p) {
    Piece piece;
    if (left_ == 0) return piece;
    while (at_ >= span_.end) {
      span_ = table_.spans[++slot_];
      at_ = span_.begin;
    }
    // Clamped and not skipped, so that all three loads are under way at once.
    const Point point = p.point(::min(at_ + member(), span_.end - 1));
    piece.cell = p.cell_at(span_.begin);
    if (at_ + member() < span_.end) piece.point = point;
    at_ += kLanes;
    --left_;
    piece.closes = at_ >= span_.end;
    return piece;
  }

 private:
  const Table& table_;
  Interval span_{};
  int slot_;
  int at_ = 0;
  int left_;
};

}  // namespace opgraft::bev
