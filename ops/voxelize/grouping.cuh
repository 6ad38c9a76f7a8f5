// The CUDA kernels that group the points by voxel: a counting sort over a hash table.
//
// A block takes one tile of one frame's points, and each thread one point. Atomics decide which
// slot a voxel gets and where its points are stored, but neither shows in the results.
#pragma once

#include <cub/block/block_scan.cuh>
#include <opgraft/device.cuh>

#include "workspace.h"

namespace opgraft::voxel {
namespace {

constexpr int kTile = CudaTuning::kTile;
using Slot = CudaWorkspace::Slot;
using Segment = CudaWorkspace::Segment;
using Membership = CudaWorkspace::Membership;

// The index of this thread's point, or -1 if it is past its frame's count.
__device__ int own_point(const Frames& frames) {
  const int position = blockIdx.x * kTile + threadIdx.x;
  const int frame = blockIdx.y;
  return position < frames.valid_points(frame) ? frame * frames.capacity + position : -1;
}

__device__ Membership membership_of(const CudaWorkspace& w, int point) {
  return point >= 0 ? w.memberships[point] : Membership{-1, 0};
}

// The exclusive prefix sum over the block's threads, all of which must call it.
template <class Int>
__device__ Int block_prefix_sum(Int value, Int& total) {
  using Scan = cub::BlockScan<Int, kTile, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage storage;
  Scan(storage).ExclusiveSum(value, value, total);
  __syncthreads();
  return value;
}

// Replaces the items by their exclusive prefix sums, and returns the total. One block does it all.
__device__ int scan_in_place(int* items, int count) {
  const int per_thread = divide_up(count, kTile);
  const int begin = ::min(int(threadIdx.x) * per_thread, count);
  const int end = ::min(begin + per_thread, count);
  int sum = 0;
  int total = 0;
  for (int i = begin; i < end; ++i) sum += items[i];
  sum = block_prefix_sum(sum, total);
  for (int i = begin; i < end; ++i) {
    const int item = items[i];
    items[i] = sum;
    sum += item;
  }
  __syncthreads();
  return total;
}

// A frame's table has as many slots as its valid points need, so the time follows the count.
__global__ void __launch_bounds__(kTile) clear_tables(Frames frames, CudaWorkspace w) {
  pdl_launch_dependents();
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) *w.counters = {};
  Slot* table = w.slots + blockIdx.y * frames.capacity * kSlotsPerPoint;
  const int slots = frames.valid_points(blockIdx.y) * kSlotsPerPoint;
  for (int i = 0; i < kSlotsPerPoint; ++i) {
    const int slot = (blockIdx.x * kSlotsPerPoint + i) * kTile + threadIdx.x;
    if (slot < slots) table[slot] = {kNoCell, INT32_MAX, 0};
  }
}

// Finds or claims the slot of a cell.
__device__ int claim_slot(const Frames& frames, const CudaWorkspace& w, Key key) {
  const int table = blockIdx.y * frames.capacity * kSlotsPerPoint;
  const int slots = frames.valid_points(blockIdx.y) * kSlotsPerPoint;
  for (int slot = home_slot(key, slots);; slot = slot + 1 < slots ? slot + 1 : 0) {
    const Key found = atomicCAS(&w.slots[table + slot].key, kNoCell, key);
    if (found == kNoCell || found == key) return table + slot;
  }
}

// Consecutive points often share a voxel. So the lowest lane of each voxel in a warp does the
// atomics for all of them.
template <class T>
__global__ void __launch_bounds__(kTile)
    insert_points(Frames frames, Grid grid, Points<T> points, CudaWorkspace w) {
  pdl_launch_dependents();
  const int point = own_point(frames);
  const Key key = point >= 0 ? grid.key_of(points[point]) : kNoCell;
  const unsigned peers = __match_any_sync(~0U, key);
  const int earlier_peers = __popc(peers & ((1U << threadIdx.x % kWarp) - 1));
  pdl_wait();
  int slot = -1;
  int arrival = 0;
  if (key != kNoCell && earlier_peers == 0) {
    slot = claim_slot(frames, w, key);
    atomicMin(&w.slots[slot].first, point);
    arrival = atomicAdd(&w.slots[slot].size, __popc(peers));
  }
  const int leader = __ffs(peers) - 1;
  slot = __shfl_sync(~0U, slot, leader);
  arrival = __shfl_sync(~0U, arrival, leader) + earlier_peers;
  if (point >= 0) w.memberships[point] = {slot, arrival};
}

// The first point of each voxel numbers it within the tile, and allocates its segment.
__global__ void __launch_bounds__(kTile) allocate_segments(Frames frames, CudaWorkspace w) {
  __shared__ int tile_begin;
  pdl_launch_dependents();
  const int point = own_point(frames);
  pdl_wait();
  const int slot = membership_of(w, point).slot;
  const Slot voxel = slot >= 0 ? w.slots[slot] : Slot{};
  const bool is_first = slot >= 0 && voxel.first == point;

  // One scan counts the voxels in the high half, and their points in the low half.
  uint64_t total = 0;
  const uint64_t earlier = block_prefix_sum(is_first ? uint64_t{1} << 32 | voxel.size : 0, total);
  if (threadIdx.x == 0) {
    w.tile_voxels[blockIdx.y * gridDim.x + blockIdx.x] = int(total >> 32);
    if (total > 0) tile_begin = atomicAdd(&w.counters->members, int(total));
  }
  __syncthreads();
  if (!is_first) return;
  w.segments[slot] = {tile_begin + int(earlier), int(earlier >> 32)};
  if (voxel.size > CudaTuning::kCrowded) w.crowded[atomicAdd(&w.counters->crowded, 1)] = slot;
}

// Sums the tiles' voxels, gives each frame its rows, and writes the counts. One block does it all.
__device__ void count_voxels(const Grouping& p, const CudaWorkspace& w) {
  __shared__ int most_occupied;
  const int tiles = p.frames.size * gridDim.x;
  const int voxels = scan_in_place(w.tile_voxels, tiles);
  if (threadIdx.x == 0) {
    w.tile_voxels[tiles] = voxels;
    most_occupied = 0;
  }
  __syncthreads();
  for (int frame = threadIdx.x; frame < p.frames.size; frame += kTile) {
    const int occupied = w.tile_voxels[(frame + 1) * gridDim.x] - w.tile_voxels[frame * gridDim.x];
    p.occupied[frame] = occupied;
    w.first_rows[frame] = ::min(occupied, p.max_voxels);
    atomicMax(&most_occupied, occupied);
  }
  __syncthreads();
  const int rows = scan_in_place(w.first_rows, p.frames.size);
  if (threadIdx.x == 0) p.write_count(w.counters->rows = rows, most_occupied);
}

// The first block also counts the voxels, which saves a launch.
__global__ void __launch_bounds__(kTile) fill_segments(Grouping p, CudaWorkspace w) {
  pdl_launch_dependents();
  const int point = own_point(p.frames);
  pdl_wait();
  const auto [slot, arrival] = membership_of(w, point);
  if (slot >= 0) w.members[w.segments[slot].begin + arrival] = point;
  if (blockIdx.x == 0 && blockIdx.y == 0) count_voxels(p, w);
}

}  // namespace
}  // namespace opgraft::voxel
