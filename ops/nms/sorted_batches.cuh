// Yields an unsorted list of keys to a block in sorted batches, largest keys first. Each batch is a
// radix select followed by a sort, so keys that the block never asks for are never sorted.
#pragma once

#include <cub/block/block_scan.cuh>

#include "greedy.cuh"

namespace opgraft::nms {

class SortedBatches {
  static constexpr int kDigitBits = 10;
  static_assert(1 << kDigitBits == kThreads, "each thread owns one histogram bin");
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    Key batch[kThreads];
    int histogram[kThreads];
    Scan::TempStorage scan;
    int taken;
  };

  __device__ SortedBatches(Shared& shared, const Key* keys, int count)
      : shared_(shared), keys_(keys), count_(count), remaining_(count) {}

  __device__ bool is_empty() const { return remaining_ == 0; }

  // Leaves the batch in `shared.batch`, followed by zeros, and returns this thread's key.
  __device__ Key next() {
    const Key lowest = remaining_ <= kThreads ? 0 : find_cutoff();
    if (threadIdx.x == 0) shared_.taken = 0;
    shared_.batch[threadIdx.x] = 0;
    __syncthreads();
    for_each_remaining([&](Key key) {
      if (key >= lowest) shared_.batch[atomicAdd(&shared_.taken, 1)] = key;
    });
    __syncthreads();
    const int taken = shared_.taken;
    remaining_ -= taken;
    highest_ = lowest - 1;
    return sorted(shared_.batch[threadIdx.x], taken);
  }

 private:
  template <class Visit>
  __device__ void for_each_remaining(const Visit& visit) const {
    constexpr int kLoads = CudaTuning::kKeyLoadsInFlight;
    for (int first = threadIdx.x; first < count_; first += kLoads * kThreads) {
      Key keys[kLoads];
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        keys[i] = first + i * kThreads < count_ ? keys_[first + i * kThreads] : 0;
      }
#pragma unroll
      for (const Key key : keys) {
        if (key != 0 && key <= highest_) visit(key);
      }
    }
  }

  // Radix select: finds a cutoff such that between kMinBatchKeys and kThreads of the remaining keys
  // are at or above it.
  __device__ Key find_cutoff() const {
    Key prefix = 0;
    int above = 0;
    for (int unknown_bits = 64;;) {
      const int shift = ::max(unknown_bits - kDigitBits, 0);
      const Key unknown_mask = ~Key{0} >> (64 - unknown_bits);
      shared_.histogram[threadIdx.x] = 0;
      __syncthreads();
      for_each_remaining([&](Key key) {
        if ((key & ~unknown_mask) == prefix)
          atomicAdd(&shared_.histogram[kThreads - 1 - ((key & unknown_mask) >> shift)], 1);
      });
      __syncthreads();
      int inclusive_sum = 0;
      Scan(shared_.scan).InclusiveSum(shared_.histogram[threadIdx.x], inclusive_sum);
      shared_.histogram[threadIdx.x] = inclusive_sum;
      const int fitting = __syncthreads_count(above + inclusive_sum <= kThreads);
      above += fitting > 0 ? shared_.histogram[fitting - 1] : 0;
      __syncthreads();
      // Descend into the first bin that does not fit into the batch. Keys are unique, so at the
      // last digit a bin holds at most one.
      prefix |= Key(kThreads - 1 - fitting) << shift;
      if (above >= CudaTuning::kMinBatchKeys || shift == 0) return prefix + (Key{1} << shift);
      unknown_bits = shift;
    }
  }

  // A bitonic sort, with only as many stages as `count` needs.
  __device__ Key sorted(Key key, int count) const {
    for (int run = 2; run < 2 * count; run *= 2) {
      for (int distance = run / 2; distance > 0; distance /= 2) {
        const Key other =
            distance < kWarp ? __shfl_xor_sync(~0U, key, distance) : exchange(key, distance);
        const bool wants_larger = ((threadIdx.x & distance) == 0) == ((threadIdx.x & run) == 0);
        key = (other > key) == wants_larger ? other : key;
      }
    }
    return exchange(key, 0);
  }

  __device__ Key exchange(Key key, int distance) const {
    __syncthreads();
    shared_.batch[threadIdx.x] = key;
    __syncthreads();
    return shared_.batch[threadIdx.x ^ distance];
  }

  Shared& shared_;
  const Key* keys_;
  int count_;
  int remaining_;
  Key highest_ = ~Key{0};  // An upper bound on the remaining keys.
};

}  // namespace opgraft::nms
