// `nms` on CUDA. Blocks take tiles of the sorted boxes. Each meets the boxes that earlier tiles
// keep as soon as they are kept, and then settles its own. Memory grows only as the boxes do.
#pragma once

#include "greedy.cuh"

namespace opgraft::nms {

inline constexpr int kRankThreads = 256;
inline constexpr int kRankedPerWarp = 4;
inline constexpr int kRankedPerBlock = kRankThreads / kWarp * kRankedPerWarp;

// `kept` and `totals` start as 0 and get a number plus 1, so that reading them needs no fence.
struct Chain {
  Upright* boxes;  // Sorted.
  int* indices;
  volatile int* kept;    // Places among the sorted.
  volatile int* totals;  // Kept up to each tile's end.
};

// Sorts by counting the better boxes, which costs far less than comparing the boxes may.
template <class T>
__global__ void __launch_bounds__(kRankThreads) rank_boxes(Suppression<T> p, Chain chain) {
  pdl_launch_dependents();
  constexpr int kTile = 8 * kRankThreads;
  __shared__ Key tile[kTile];
  const auto key_at = [&](int i) { return i < p.size ? make_key(p.scores[i], i) : 0; };
  const int lane = threadIdx.x % kWarp;
  const int first = blockIdx.x * kRankedPerBlock + threadIdx.x / kWarp * kRankedPerWarp;
  const bool writes = lane < kRankedPerWarp && first + lane < p.size;
  const Upright box = p.box(writes ? first + lane : 0);
  Key keys[kRankedPerWarp];
  int better[kRankedPerWarp] = {};
  for (int i = 0; i < kRankedPerWarp; ++i) keys[i] = key_at(first + i);

  for (int begin = 0; begin < p.size; begin += kTile) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile; i += kRankThreads)
      tile[i + threadIdx.x] = key_at(begin + i + threadIdx.x);
    __syncthreads();
#pragma unroll 8
    for (int other = lane; other < ::min(kTile, p.size - begin); other += kWarp) {
      for (int i = 0; i < kRankedPerWarp; ++i) better[i] += tile[other] > keys[i];
    }
  }
  int place = 0;
  for (int i = 0; i < kRankedPerWarp; ++i) {
    const int total = warp_sum(better[i]);
    if (lane == i) place = total;
  }
  if (!writes) return;
  chain.boxes[place] = box;
  chain.indices[place] = first + lane;
  chain.kept[place] = 0;
  chain.totals[place] = 0;
}

// Stages the next boxes that earlier tiles have kept, and returns how many there are so far.
__device__ inline int stage_kept(const Chain& chain, int seen, int most, Entry<Upright>* staged) {
  __shared__ int arrived;
  if (threadIdx.x == 0) arrived = kStagedBoxes;
  __syncthreads();
  if (threadIdx.x < kStagedBoxes) {
    const int row = seen + threadIdx.x;
    const int place = row < most ? chain.kept[row] - 1 : -1;
    if (place >= 0) staged[threadIdx.x] = {chain.boxes[place], 0};
    const unsigned missing = __ballot_sync(~0U, place < 0);
    if (threadIdx.x % kWarp + 1 == __ffs(missing)) atomicMin(&arrived, threadIdx.x);
  }
  __syncthreads();
  return arrived;
}

// Blocks start in the order of their indices, so a block waits only for those that run.
__global__ void __launch_bounds__(kThreads, 1)
    suppress_tiles(Chain chain, int size, float threshold, int64_t* keep, int32_t* count) {
  __shared__ Greedy<Upright>::Shared shared;
  pdl_wait();
  const int first = blockIdx.x * kThreads;
  const int place = ::min(first + int(threadIdx.x), size - 1);
  const int index = chain.indices[place];
  Greedy<Upright> greedy(shared, {chain.boxes[place], 0}, first + threadIdx.x < size, threshold);

  int seen = 0;
  for (bool is_complete = blockIdx.x == 0; !is_complete;) {
    const int total = threadIdx.x == kThreads - 1 ? chain.totals[blockIdx.x - 1] - 1 : -1;
    const int arrived = stage_kept(chain, seen, first, shared.staged);
    greedy.meet_staged(arrived);
    seen += arrived;
    is_complete = __syncthreads_or(total == seen) != 0;
  }

  const int total = greedy.settle(seen, size, [&](int row) {
    chain.kept[row] = place + 1;
    keep[row] = index;
  });
  if (threadIdx.x > 0) return;
  chain.totals[blockIdx.x] = total + 1;
  if (blockIdx.x == gridDim.x - 1) *count = total;
}

}  // namespace opgraft::nms
