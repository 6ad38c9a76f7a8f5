// Gives a block an unsorted list of keys in sorted batches, from the best on, so that those which
// it never reaches are never sorted.
#pragma once

#include <cub/block/block_scan.cuh>

#include "greedy.cuh"

namespace opgraft::nms {

class Batches {
  static constexpr int kDigitBits = 10;
  static_assert(1 << kDigitBits == kThreads, "a thread has a digit");
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

 public:
  struct Shared {
    Key batch[kThreads];
    int histogram[kThreads];
    Scan::TempStorage scan;
    int taken;
  };

  __device__ Batches(Shared& shared, const Key* keys, int count)
      : shared_(shared), keys_(keys), count_(count), left_(count) {}

  __device__ bool is_empty() const { return left_ == 0; }

  // Leaves the batch in `shared.batch`, followed by zeros, and returns this thread's key.
  __device__ Key next() {
    const Key lowest = left_ <= kThreads ? 0 : find_cut();
    if (threadIdx.x == 0) shared_.taken = 0;
    shared_.batch[threadIdx.x] = 0;
    __syncthreads();
    for_each_left([&](Key key) {
      if (key >= lowest) shared_.batch[atomicAdd(&shared_.taken, 1)] = key;
    });
    __syncthreads();
    const int taken = shared_.taken;
    left_ -= taken;
    highest_ = lowest - 1;
    return sorted(shared_.batch[threadIdx.x], taken);
  }

 private:
  template <class Visit>
  __device__ void for_each_left(const Visit& visit) const {
    constexpr int kLoads = 8;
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

  // Finds, digit by digit, a key with between half a batch and a whole one at or above it.
  __device__ Key find_cut() const {
    Key prefix = 0;
    int above = 0;
    for (int unknown = 64;;) {
      const int shift = ::max(unknown - kDigitBits, 0);
      const Key span = ~Key{0} >> (64 - unknown);
      shared_.histogram[threadIdx.x] = 0;
      __syncthreads();
      for_each_left([&](Key key) {
        if ((key & ~span) == prefix)
          atomicAdd(&shared_.histogram[kThreads - 1 - ((key & span) >> shift)], 1);
      });
      __syncthreads();
      int through = 0;
      Scan(shared_.scan).InclusiveSum(shared_.histogram[threadIdx.x], through);
      shared_.histogram[threadIdx.x] = through;
      const int fitting = __syncthreads_count(above + through <= kThreads);
      above += fitting > 0 ? shared_.histogram[fitting - 1] : 0;
      __syncthreads();
      // That of the first digit which does not fit. Keys differ, so the last digits all do.
      prefix |= Key(kThreads - 1 - fitting) << shift;
      if (above >= kThreads / 2 || shift == 0) return prefix + (Key{1} << shift);
      unknown = shift;
    }
  }

  // A bitonic network, as wide as the batch needs.
  __device__ Key sorted(Key key, int count) const {
    for (int run = 2; run < 2 * count; run *= 2) {
      for (int apart = run / 2; apart > 0; apart /= 2) {
        const Key other = apart < kWarp ? __shfl_xor_sync(~0U, key, apart) : swapped(key, apart);
        const bool wants_larger = ((threadIdx.x & apart) == 0) == ((threadIdx.x & run) == 0);
        key = (other > key) == wants_larger ? other : key;
      }
    }
    return swapped(key, 0);
  }

  __device__ Key swapped(Key key, int apart) const {
    __syncthreads();
    shared_.batch[threadIdx.x] = key;
    __syncthreads();
    return shared_.batch[threadIdx.x ^ apart];
  }

  Shared& shared_;
  const Key* keys_;
  int count_;
  int left_;
  Key highest_ = ~Key{0};  // Of those left.
};

}  // namespace opgraft::nms
