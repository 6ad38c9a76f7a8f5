// Greedy suppression within a block. Each thread holds one candidate, in descending order of score.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::nms {

inline constexpr int kThreads = CudaTuning::kTileBoxes;
inline constexpr int kStagedBoxes = CudaTuning::kStagedBoxes;
static_assert(kThreads == kWarp * kWarp, "a round compares 32 candidates, a pair in each thread");

template <class Box>
struct Entry {
  Box box;
  int group;
};

// With `kHasGroups`, most pairs are expected to be in different groups.
template <class Box, bool kHasGroups>
class BlockNms {
 public:
  struct Shared {
    Entry<Box> staged[kStagedBoxes];
    unsigned suppressors[kWarp];
    int alive_in_warp[kWarp];
  };

  __device__ BlockNms(Shared& shared, const Entry<Box>& own, bool is_alive, float threshold)
      : shared_(shared), own_(own), is_alive_(is_alive), threshold_(threshold) {}

  // Compares this thread's candidate with `count` previously kept boxes, which the caller has
  // copied to `Shared::staged`.
  __device__ void compare_with_staged(int count) {
    for (int first = 0; first < count; first += kWarp) {
      compare_with(shared_.staged + first,
                   count - first < kWarp ? lanes_below(count - first) : ~0U);
    }
  }

  // Decides which candidates are kept. Each round takes the 32 best that remain, resolves them
  // among themselves, and compares the rest with the ones it kept. Calls `keep(row)` in the thread
  // of each kept box, with rows from `count` up to but excluding `max_count`. Returns the new
  // count.
  template <class Keep>
  __device__ int resolve(int count, int max_count, const Keep& keep) {
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x / kWarp;
    while (count < max_count) {
      const unsigned alive = __ballot_sync(~0U, is_alive_);
      if (lane == 0) shared_.alive_in_warp[warp] = __popc(alive);
      const int left = __syncthreads_count(is_alive_);
      if (left == 0) break;
      const int rank = warp_sum(lane < warp ? shared_.alive_in_warp[lane] : 0) +
                       __popc(alive & lanes_below(lane));
      const bool is_in_round = is_alive_ && rank < kWarp;
      if (is_in_round) shared_.staged[rank] = own_;
      __syncthreads();

      const bool is_pair = lane < warp && warp < left;
      const unsigned suppressors =
          __ballot_sync(~0U, is_pair && suppresses(shared_.staged[lane], shared_.staged[warp]));
      if (lane == 0) shared_.suppressors[warp] = suppressors;
      __syncthreads();

      const unsigned kept = fixed_point(shared_.suppressors[lane], lane < left);
      if (is_in_round) {
        const int row = count + __popc(kept & lanes_below(rank));
        if ((kept >> rank & 1) != 0 && row < max_count) keep(row);
        is_alive_ = false;
      }
      count = ::min(count + __popc(kept), max_count);
      if (count < max_count) compare_with(shared_.staged, kept);
    }
    return count;
  }

 private:
  __device__ static unsigned lanes_below(int lane) { return (1U << lane) - 1; }

  // Compares this thread's candidate with the entries whose bits are set in `chosen`. A branch-free
  // bounding-box test rules out most of them before any IoU is computed.
  __device__ void compare_with(const Entry<Box>* entries, unsigned chosen) {
    if (!is_alive_) return;
    constexpr int kBatch = CudaTuning::kOverlapTestBatch;
    unsigned near = 0;
#pragma unroll
    for (int first = 0; first < kWarp; first += kBatch) {
      if ((chosen >> first) == 0) break;
#pragma unroll
      for (int i = first; i < first + kBatch; ++i) {
        const bool is_rival = !kHasGroups || entries[i].group == own_.group;
        if (entries[i].box.may_touch(own_.box) && is_rival) near |= 1U << i;
      }
    }
    for (near &= chosen; near != 0 && is_alive_; near &= near - 1) {
      is_alive_ = !suppresses(entries[__ffs(near) - 1], own_);
    }
  }

  // Returns the mask of the lanes that no kept lane suppresses, by fixed-point iteration. Each
  // iteration decides at least one more lane, and usually nearly all of them.
  __device__ static unsigned fixed_point(unsigned suppressors, bool exists) {
    unsigned kept = ~0U;
    for (unsigned before = 0; kept != before;) {
      before = kept;
      kept = __ballot_sync(~0U, exists && (suppressors & before) == 0);
    }
    return kept;
  }

  __device__ bool suppresses(const Entry<Box>& better, const Entry<Box>& worse) const {
    return better.group == worse.group && iou_exceeds(better.box, worse.box, threshold_);
  }

  Shared& shared_;
  Entry<Box> own_;
  bool is_alive_;
  float threshold_;
};

}  // namespace opgraft::nms
