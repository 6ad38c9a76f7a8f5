// The CUDA kernel that restores the first-come order: of the points in each voxel, and of the
// voxels.
#pragma once

#include "grouping.cuh"

namespace opgraft::voxel {
namespace {

// The block sorts a voxel's lowest points, in linear time. It marks them in a bitmap of point
// indices, where a point's rank is the number of marks before it.
__device__ void sort_crowded_voxel(const CudaWorkspace& w, int slot, int max_points) {
  constexpr int kWords = CudaTuning::kBitmapWords;
  constexpr int kBits = kTile * kWords * 32;
  static_assert(kWords % 2 == 1, "an odd stride is free of bank conflicts");
  __shared__ unsigned bitmap[kTile * kWords];
  unsigned* own_words = bitmap + threadIdx.x * kWords;

  const Slot voxel = w.slots[slot];
  const int begin = w.segments[slot].begin;
  const int wanted = ::min(voxel.size, max_points);
  for (int found = 0, lowest = voxel.first; found < wanted; lowest += kBits) {
    for (int i = 0; i < kWords; ++i) own_words[i] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < voxel.size; i += kTile) {
      const unsigned bit = w.members[begin + i] - lowest;
      if (bit < kBits) atomicOr(&bitmap[bit / 32], 1U << bit % 32);
    }
    __syncthreads();
    int marks = 0;
    int total = 0;
    for (int i = 0; i < kWords; ++i) marks += __popc(own_words[i]);
    int rank = found + block_prefix_sum(marks, total);
    found += total;
    for (int i = 0; i < kWords && marks > 0; ++i) {
      const int word_start = lowest + (threadIdx.x * kWords + i) * 32;
      for (unsigned word = own_words[i]; word != 0 && rank < wanted; word &= word - 1)
        w.sorted[begin + rank++] = word_start + __ffs(word) - 1;
    }
  }
}

__device__ void order_point(const Grouping& p, const CudaWorkspace& w, int point, int slot) {
  const Slot voxel = w.slots[slot];
  const Segment segment = w.segments[slot];
  if (voxel.size <= CudaTuning::kCrowded) {
    int rank = 0;
#pragma unroll 4
    for (int i = 0; i < voxel.size; ++i) rank += w.members[segment.begin + i] < point;
    w.sorted[segment.begin + rank] = point;
  }
  if (voxel.first == point) {
    const int* tiles = w.tile_voxels + blockIdx.y * gridDim.x;
    const int number = tiles[blockIdx.x] - tiles[0] + segment.number_in_tile;
    if (number < p.max_voxels) w.row_slots[w.first_rows[blockIdx.y] + number] = slot;
  }
}

__global__ void __launch_bounds__(kTile) order_points(Grouping p, CudaWorkspace w) {
  pdl_launch_dependents();
  const int point = own_point(p.frames);
  pdl_wait();
  const int crowded = w.counters->crowded;
  if (const int slot = membership_of(w, point).slot; slot >= 0) order_point(p, w, point, slot);
  for (int i = blockIdx.y * gridDim.x + blockIdx.x; i < crowded; i += gridDim.x * gridDim.y)
    sort_crowded_voxel(w, w.crowded[i], p.max_points);
}

}  // namespace
}  // namespace opgraft::voxel
