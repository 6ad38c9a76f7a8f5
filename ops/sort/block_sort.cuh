// A bitonic sort of short rows in registers, with one or more whole rows in each block.
//
// Each key is packed with its position. So no two are equal, which makes the sort stable, and one
// integer comparison orders a pair. A row is padded to a power of two, and each thread holds 8
// consecutive places of it. Threads exchange them by shuffles within a warp, and otherwise through
// shared memory.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::sorting {

// The position is in the first word, or in its lower half beside a key of 16 bits.
template <class Bits>
struct PackedEntry {
  using Key = typename Row<Bits>::Key;
  static constexpr int kWords = sizeof(Bits) / 4 + 1;
  uint32_t words[kWords];

  __device__ static PackedEntry of(Key key, uint32_t position) {
    if constexpr (kWords == 1) return {{key << 16 | position}};
    if constexpr (kWords == 2) return {{position, key}};
    if constexpr (kWords == 3) return {{position, uint32_t(key), uint32_t(key >> 32)}};
  }

  __device__ Entry<Key> unpacked() const {
    if constexpr (kWords == 1) return {words[0] >> 16, int(words[0] & 0xffff)};
    if constexpr (kWords == 2) return {words[1], int(words[0])};
    if constexpr (kWords == 3) return {joined(1), int(words[0])};
  }

  // Keeps the smaller or the larger of this entry and another.
  __device__ void keep(bool wants_smaller, PackedEntry other) {
    if constexpr (kWords == 1) {
      words[0] = wants_smaller ? ::min(words[0], other.words[0]) : ::max(words[0], other.words[0]);
    } else if (other.is_before(*this) == wants_smaller) {
      *this = other;
    }
  }

  __device__ static void order(PackedEntry& low, PackedEntry& high) {
    const PackedEntry old = low;
    if constexpr (kWords == 1) {
      low.keep(true, high);
      high.keep(false, old);
    } else if (high.is_before(low)) {
      low = high;
      high = old;
    }
  }

 private:
  __device__ uint64_t joined(int low) const { return uint64_t{words[low + 1]} << 32 | words[low]; }

  __device__ bool is_before(PackedEntry other) const {
    if constexpr (kWords == 2) return joined(0) < other.joined(0);
    if constexpr (kWords == 3) {
      return (words[2] < other.words[2]) |
             ((words[2] == other.words[2]) & (joined(0) < other.joined(0)));
    }
  }
};

// One thread's part of the network. Merging two sorted runs starts by comparing each place with its
// mirror image, so every comparison moves the smaller entry to the lower place.
template <class Bits>
class BitonicThread {
 public:
  using Packed = PackedEntry<Bits>;
  static constexpr int kItems = 8;

  // Each item has a line of shared memory. Four spare places keep `read` free of bank conflicts.
  OPGRAFT_HD static int pitch(int threads) { return threads + 4; }

  // The order of the entries does not matter yet, so neighbouring threads load neighbouring ones.
  __device__ BitonicThread(const Row<Bits>& row, int length, int threads_per_row) {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int position = item * threads_per_row + (threadIdx.x & (threads_per_row - 1));
      const auto key = row.key(::min(position, length - 1));
      items_[item] = Packed::of(position < length ? key : Bits(-1), position);
    }
  }

  __device__ void sort(int threads_per_row) {
    compare_items<1>();
    compare_items<3, 1>();
    compare_items<7, 2, 1>();
    for (int threads = 2; threads <= threads_per_row; threads *= 2) {
      compare_threads<kItems - 1>(threads - 1, threads / 2);
      for (int distance = threads / 4; distance > 0; distance /= 2) {
        compare_threads<0>(distance, distance);
      }
      compare_items<4, 2, 1>();
    }
  }

  // Makes all threads' entries available to `read`.
  __device__ void publish() const {
    __syncthreads();
#pragma unroll
    for (int item = 0; item < kItems; ++item) slot(threadIdx.x, item) = items_[item];
    __syncthreads();
  }

  __device__ static Packed read(unsigned place) { return slot(place / kItems, place % kItems); }

 private:
  __device__ static Packed& slot(int thread, int item) {
    return dynamic_shared<Packed>()[item * pitch(blockDim.x) + thread];
  }

  // For each mask in turn, compares the items whose numbers differ in those bits.
  template <int... kMasks>
  __device__ void compare_items() {
    constexpr int kAll[] = {kMasks...};
#pragma unroll
    for (const int mask : kAll) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (item < (item ^ mask)) Packed::order(items_[item], items_[item ^ mask]);
      }
    }
  }

  // The same between threads. `top_bit` is the highest bit of `thread_mask`.
  template <int kItemMask>
  __device__ void compare_threads(int thread_mask, int top_bit) {
    Packed others[kItems];
    if (top_bit < kWarp) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
#pragma unroll
        for (int i = 0; i < Packed::kWords; ++i) {
          others[item].words[i] =
              __shfl_xor_sync(~0U, items_[item ^ kItemMask].words[i], thread_mask);
        }
      }
    } else {
      publish();
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        others[item] = slot(threadIdx.x ^ thread_mask, item ^ kItemMask);
      }
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item)
      items_[item].keep(!(threadIdx.x & top_bit), others[item]);
  }

  Packed items_[kItems];
};

// A row has 2^row_bits threads.
template <class Bits>
__global__ void __launch_bounds__(CudaTuning::kMaxShortRow / BitonicThread<Bits>::kItems)
    block_sort_kernel(SortProblem p, int row_bits, FastDivmod kept) {
  using Thread = BitonicThread<Bits>;
  const int first_row = blockIdx.x * (blockDim.x >> row_bits);
  const int rows = ::min(int(blockDim.x >> row_bits), p.rows - first_row);
  pdl_wait();
  const Row<Bits> own(p, first_row + ::min(int(threadIdx.x >> row_bits), rows - 1));
  Thread thread(own, p.length, 1 << row_bits);
  thread.sort(1 << row_bits);
  thread.publish();
  for (int output = threadIdx.x; output < rows * kept; output += blockDim.x) {
    int row = output;
    const int rank = kept.divmod(row);
    const auto entry = Thread::read((row * Thread::kItems << row_bits) + rank).unpacked();
    Row<Bits>(p, first_row + row).write(rank, entry);
  }
}

template <class Bits>
void block_sort(const Cuda& ctx, const SortProblem& p) {
  using Thread = BitonicThread<Bits>;
  int row_bits = 0;
  while (Thread::kItems << row_bits < p.length) ++row_bits;
  const int threads = std::max(1 << row_bits, CudaTuning::kMinBlockSortThreads);
  const size_t bytes = Thread::kItems * Thread::pitch(threads) * sizeof(PackedEntry<Bits>);
  ctx.launch({divide_up(p.rows, threads >> row_bits), threads, bytes, kProgrammaticDependentLaunch},
             block_sort_kernel<Bits>, p, row_bits, FastDivmod(p.kept));
}

}  // namespace opgraft::sorting
