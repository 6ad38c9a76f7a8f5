// `nms` on CUDA. One kernel sorts the boxes. In the second, each block takes a tile of the sorted
// boxes. It compares them with the boxes that earlier blocks keep, as soon as those are published,
// and then resolves its own tile. The workspace is linear in the number of boxes.
#pragma once

#include "greedy.cuh"

namespace opgraft::nms {

inline constexpr int kRankThreads = CudaTuning::kRankThreads;
inline constexpr int kRankedPerWarp = CudaTuning::kRankedPerWarp;
inline constexpr int kRankedPerBlock = kRankThreads / kWarp * kRankedPerWarp;

// Blocks publish their results in `kept` and `totals`. An entry is 0 until it is ready, and then
// its value plus 1. The flag and the value are thus one word, and reading them needs no fence.
struct SortedBoxes {
  AxisAligned* boxes;  // Sorted.
  int* indices;
  volatile int* kept;    // The kept boxes, as indices into `boxes`.
  volatile int* totals;  // How many boxes are kept up to the end of each tile.
};

// A rank sort: a box's position is the number of boxes with a larger key. That is quadratic, but
// costs far less than the worst case of the suppression itself.
template <class T>
__global__ void __launch_bounds__(kRankThreads) rank_boxes(NmsProblem<T> p, SortedBoxes sorted) {
  pdl_launch_dependents();
  constexpr int kTile = CudaTuning::kRankKeysPerThread * kRankThreads;
  __shared__ Key tile[kTile];
  const auto key_at = [&](int i) { return i < p.size ? make_key(p.scores[i], i) : 0; };
  const int lane = threadIdx.x % kWarp;
  const int first = blockIdx.x * kRankedPerBlock + threadIdx.x / kWarp * kRankedPerWarp;
  const bool writes = lane < kRankedPerWarp && first + lane < p.size;
  const AxisAligned box = p.box(writes ? first + lane : 0);
  Key keys[kRankedPerWarp];
  int better[kRankedPerWarp] = {};
  for (int i = 0; i < kRankedPerWarp; ++i) keys[i] = key_at(first + i);

  for (int begin = 0; begin < p.size; begin += kTile) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kTile; i += kRankThreads)
      tile[i + threadIdx.x] = key_at(begin + i + threadIdx.x);
    __syncthreads();
#pragma unroll CudaTuning::kRankUnroll
    for (int other = lane; other < ::min(kTile, p.size - begin); other += kWarp) {
      for (int i = 0; i < kRankedPerWarp; ++i) better[i] += tile[other] > keys[i];
    }
  }
  int rank = 0;
  for (int i = 0; i < kRankedPerWarp; ++i) {
    const int total = warp_sum(better[i]);
    if (lane == i) rank = total;
  }
  if (!writes) return;
  sorted.boxes[rank] = box;
  sorted.indices[rank] = first + lane;
  sorted.kept[rank] = 0;
  sorted.totals[rank] = 0;
}

// Copies the kept boxes from row `seen` on to shared memory, up to the first that is not yet
// published, and returns how many that is.
__device__ inline int stage_kept(const SortedBoxes& sorted, int seen, int max_count,
                                 Entry<AxisAligned>* staged) {
  __shared__ int arrived;
  if (threadIdx.x == 0) arrived = kStagedBoxes;
  __syncthreads();
  if (threadIdx.x < kStagedBoxes) {
    const int row = seen + threadIdx.x;
    const int rank = row < max_count ? sorted.kept[row] - 1 : -1;
    if (rank >= 0) staged[threadIdx.x] = {sorted.boxes[rank], 0};
    const unsigned missing = __ballot_sync(~0U, rank < 0);
    if (threadIdx.x % kWarp + 1 == __ffs(missing)) atomicMin(&arrived, threadIdx.x);
  }
  __syncthreads();
  return arrived;
}

// A block spins on the results of earlier blocks. Blocks are scheduled in the order of their
// indices, so those have already started and this cannot deadlock.
__global__ void __launch_bounds__(kThreads, 1)
    suppress_tiles(SortedBoxes sorted, int size, float threshold, int64_t* keep, int32_t* count) {
  __shared__ BlockNms<AxisAligned, false>::Shared shared;
  pdl_wait();
  const int first = blockIdx.x * kThreads;
  const int rank = ::min(first + int(threadIdx.x), size - 1);
  const int index = sorted.indices[rank];
  BlockNms<AxisAligned, false> block_nms(shared, {sorted.boxes[rank], 0},
                                         first + threadIdx.x < size, threshold);

  // The previous block publishes the total only when all earlier boxes are decided. Until then,
  // compare with each batch of kept boxes as it appears.
  int seen = 0;
  for (bool is_complete = blockIdx.x == 0; !is_complete;) {
    const int total = threadIdx.x == kThreads - 1 ? sorted.totals[blockIdx.x - 1] - 1 : -1;
    const int arrived = stage_kept(sorted, seen, first, shared.staged);
    block_nms.compare_with_staged(arrived);
    seen += arrived;
    is_complete = __syncthreads_or(total == seen) != 0;
  }

  const int total = block_nms.resolve(seen, size, [&](int row) {
    sorted.kept[row] = rank + 1;
    keep[row] = index;
  });
  if (threadIdx.x > 0) return;
  sorted.totals[blockIdx.x] = total + 1;
  if (blockIdx.x == gridDim.x - 1) *count = total;
}

}  // namespace opgraft::nms
