// Greedy suppression in a block whose threads each hold one candidate, the best in the first.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::nms {

inline constexpr int kThreads = kTileBoxes;
inline constexpr int kStagedBoxes = 256;
static_assert(kThreads == kWarp * kWarp, "a round compares 32 candidates, a pair in each thread");

template <class Box>
struct Entry {
  Box box;
  int group;
};

template <class Box>
class Greedy {
 public:
  struct Shared {
    Entry<Box> staged[kStagedBoxes];
    unsigned suppressors[kWarp];
    int alive_in_warp[kWarp];
  };

  __device__ Greedy(Shared& shared, const Entry<Box>& own, bool is_alive, float threshold)
      : shared_(shared), own_(own), is_alive_(is_alive), threshold_(threshold) {}

  // With boxes that were kept earlier, and that the caller has staged.
  __device__ void meet_staged(int count) {
    for (int first = 0; first < count; first += kWarp) {
      meet(shared_.staged + first, count - first < kWarp ? below(count - first) : ~0U);
    }
  }

  // Settles the 32 best that are left, round after round. Calls `keep(row)` in the thread of each
  // box that it keeps, with rows from `count` to at most `most`, and returns the next row.
  template <class Keep>
  __device__ int settle(int count, int most, const Keep& keep) {
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x / kWarp;
    while (count < most) {
      const unsigned alive = __ballot_sync(~0U, is_alive_);
      if (lane == 0) shared_.alive_in_warp[warp] = __popc(alive);
      const int left = __syncthreads_count(is_alive_);
      if (left == 0) break;
      const int place =
          warp_sum(lane < warp ? shared_.alive_in_warp[lane] : 0) + __popc(alive & below(lane));
      const bool is_in_round = is_alive_ && place < kWarp;
      if (is_in_round) shared_.staged[place] = own_;
      __syncthreads();

      const bool is_pair = lane < warp && warp < left;
      const unsigned suppressors =
          __ballot_sync(~0U, is_pair && suppresses(shared_.staged[lane], shared_.staged[warp]));
      if (lane == 0) shared_.suppressors[warp] = suppressors;
      __syncthreads();

      const unsigned kept = fixed_point(shared_.suppressors[lane], lane < left);
      if (is_in_round) {
        const int row = count + __popc(kept & below(place));
        if ((kept >> place & 1) != 0 && row < most) keep(row);
        is_alive_ = false;
      }
      count = ::min(count + __popc(kept), most);
      if (count < most) meet(shared_.staged, kept);
    }
    return count;
  }

 private:
  __device__ static unsigned below(int lane) { return (1U << lane) - 1; }

  // With some of 32 entries. A cheap test, free of branches, rules out most.
  __device__ void meet(const Entry<Box>* entries, unsigned chosen) {
    if (!is_alive_) return;
    unsigned near = 0;
#pragma unroll
    for (int first = 0; first < kWarp; first += 8) {
      if ((chosen >> first) == 0) break;
#pragma unroll
      for (int i = first; i < first + 8; ++i) {
        if (entries[i].box.may_touch(own_.box)) near |= 1U << i;
      }
    }
    for (near &= chosen; near != 0 && is_alive_; near &= near - 1) {
      is_alive_ = !suppresses(entries[__ffs(near) - 1], own_);
    }
  }

  // Each turn settles at least one more lane, and usually nearly all.
  __device__ static unsigned fixed_point(unsigned suppressors, bool exists) {
    unsigned kept = ~0U;
    for (unsigned before = 0; kept != before;) {
      before = kept;
      kept = __ballot_sync(~0U, exists && (suppressors & before) == 0);
    }
    return kept;
  }

  __device__ bool suppresses(const Entry<Box>& better, const Entry<Box>& worse) const {
    return better.group == worse.group && overlap(better.box, worse.box, threshold_);
  }

  Shared& shared_;
  Entry<Box> own_;
  bool is_alive_;
  float threshold_;
};

}  // namespace opgraft::nms
