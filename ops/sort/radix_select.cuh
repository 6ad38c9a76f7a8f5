// Radix select: finds the k smallest keys of each long row without moving any.
//
// Each pass fixes one more digit of the k-th key, from the top. A last pass lists the keys below
// that one, and the first of those that equal it, in the order of their positions.
#pragma once

#include <cub/block/block_scan.cuh>

#include "parts.cuh"
#include "problem.h"

namespace opgraft::sorting {

inline constexpr int kSelectThreads = 512;

template <class Bits>
class RadixSelectBlock {
 public:
  using Key = typename Row<Bits>::Key;
  using Scan = cub::BlockScan<int, kSelectThreads, cub::BLOCK_SCAN_WARP_SCANS>;

  struct Shared {
    int counts[kSelectDigits];
    int digit;
    int wanted;
    Tally in_part;
    Tally in_earlier_parts;
    typename Scan::TempStorage scan;
  };

  __device__ RadixSelectBlock(const Parts& parts, const SortProblem& p, SelectExchange& exchange,
                              Shared& shared)
      : parts_(parts),
        row_(p, parts.row()),
        exchange_(exchange),
        shared_(shared),
        begin_(parts.begin()),
        end_(parts.end()),
        wanted_(p.kept) {}

  __device__ void select(int* selection) {
    if (threadIdx.x == 0) shared_.in_part = shared_.in_earlier_parts = {};
    if (parts_.is_split()) {
      int* counts = exchange_.counts[parts_.row()][0];
      const int threads = parts_.per_row() * kSelectThreads;
      const int thread = parts_.part() * kSelectThreads + threadIdx.x;
      for (int i = thread; i < kPasses * kSelectDigits; i += threads) counts[i] = 0;
    }
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const int shift = (kPasses - 1 - pass) * CudaTuning::kSelectBits;
      count_digits(shift);
      if (pass == 0) parts_.barrier();  // The row's counts are now cleared.
      choose_digit(pass, shift);
    }
    list_selection(selection, tally_of_earlier_parts());
  }

 private:
  static constexpr int kPasses = divide_up(8 * int{sizeof(Bits)}, CudaTuning::kSelectBits);
  static constexpr int kDigitsPerThread = kSelectDigits / kSelectThreads;
  static constexpr int kItems = CudaTuning::kItemsPerThread;
  static constexpr int kTile = kSelectThreads * kItems;

  // Positions are clamped rather than tested, so that all loads are in flight together.
  __device__ void load(Key (&keys)[kItems], int first, int step) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      keys[item] = row_.key(::min(first + item * step, end_ - 1));
    }
  }

  // Counts the next digit of the keys that have the threshold's higher digits.
  __device__ void count_digits(int shift) {
    for (int i = threadIdx.x; i < kSelectDigits; i += kSelectThreads) shared_.counts[i] = 0;
    __syncthreads();
    for (int first = begin_ + threadIdx.x; first < end_; first += kTile) {
      Key keys[kItems];
      load(keys, first, kSelectThreads);
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        const Key digit = (keys[item] ^ threshold_) >> shift;
        if (digit < kSelectDigits && first + item * kSelectThreads < end_) {
          atomicAdd(&shared_.counts[digit], 1);
        }
      }
    }
    __syncthreads();
  }

  // Adds the next digit to the threshold, and updates this part's tally.
  __device__ void choose_digit(int pass, int shift) {
    const int first = threadIdx.x * kDigitsPerThread;
    int in_part[kDigitsPerThread];
    int in_row[kDigitsPerThread];
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) in_row[i] = in_part[i] = shared_.counts[first + i];
    if (parts_.is_split()) {
      int* counts = exchange_.counts[parts_.row()][pass];
      for (int i = threadIdx.x; i < kSelectDigits; i += kSelectThreads) {
        if (shared_.counts[i] > 0) atomicAdd(counts + i, shared_.counts[i]);
      }
      parts_.barrier();
#pragma unroll
      for (int i = 0; i < kDigitsPerThread; ++i) in_row[i] = counts[first + i];
    }
    int smaller[kDigitsPerThread];
    Scan(shared_.scan).ExclusiveSum(in_row, smaller);
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) {
      if (smaller[i] < wanted_ && wanted_ <= smaller[i] + in_row[i]) {
        shared_.digit = first + i;
        shared_.wanted = wanted_ - smaller[i];
        shared_.in_part.equal = in_part[i];
      }
    }
    __syncthreads();
    threshold_ |= Key(shared_.digit) << shift;
    wanted_ = shared_.wanted;
#pragma unroll
    for (int i = 0; i < kDigitsPerThread; ++i) below_ += first + i < shared_.digit ? in_part[i] : 0;
  }

  __device__ static void add_to(int& total, int term) {
    term = warp_sum(term);
    if (threadIdx.x % kWarp == 0) atomicAdd(&total, term);
  }

  __device__ Tally tally_of_earlier_parts() {
    if (!parts_.is_split()) return {};
    add_to(shared_.in_part.below, below_);
    __syncthreads();
    if (threadIdx.x == 0) exchange_.tallies[blockIdx.x] = shared_.in_part;
    parts_.barrier();
    const bool is_earlier = threadIdx.x < parts_.part();
    const Tally tally = is_earlier ? exchange_.tallies[blockIdx.x - 1 - threadIdx.x] : Tally{};
    add_to(shared_.in_earlier_parts.below, tally.below);
    add_to(shared_.in_earlier_parts.equal, tally.equal);
    __syncthreads();
    return shared_.in_earlier_parts;
  }

  __device__ void list_selection(int* selection, Tally before_tile) {
    constexpr int kEqual = 1 << 16;  // One scan sums both counts, in the halves of an int.
    for (int tile = begin_; tile < end_; tile += kTile) {
      const int first = tile + threadIdx.x * kItems;
      Key keys[kItems];
      load(keys, first, 1);
      int counts[kItems];
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        const int count = keys[item] < threshold_ ? 1 : keys[item] == threshold_ ? kEqual : 0;
        counts[item] = first + item < end_ ? count : 0;
      }
      int earlier[kItems];
      int total = 0;
      Scan(shared_.scan).ExclusiveSum(counts, earlier, total);
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        const int below = before_tile.below + (earlier[item] & (kEqual - 1));
        const int equal = before_tile.equal + (earlier[item] >> 16);
        if (counts[item] == 1 || (counts[item] == kEqual && equal < wanted_)) {
          selection[below + ::min(equal, wanted_)] = first + item;
        }
      }
      before_tile.below += total % kEqual;
      before_tile.equal += total / kEqual;
      __syncthreads();
    }
  }

  const Parts& parts_;
  const Row<Bits> row_;
  SelectExchange& exchange_;
  Shared& shared_;
  int begin_;
  int end_;
  Key threshold_ = 0;  // The digits of the k-th key that are known so far.
  int wanted_;         // How many of the keys with those digits belong to the selection.
  int below_ = 0;      // This thread's share of the part's keys that are below them.
};

template <class Bits>
__global__ void __launch_bounds__(kSelectThreads)
    radix_select_kernel(Parts parts, SortProblem p, SelectExchange* exchange, int* selection) {
  __shared__ typename RadixSelectBlock<Bits>::Shared shared;
  if (parts.is_split()) pdl_launch_dependents();
  p.selection = nullptr;  // It is null anyway, but this lets the compiler drop the test.
  RadixSelectBlock<Bits>(parts, p, *exchange, shared).select(selection + parts.row() * p.kept);
}

// Returns the same problem, restricted to the elements that it keeps.
template <class Bits>
SortProblem radix_select(const Cuda& ctx, SortProblem p) {
  auto* exchange = ctx.scratch<SelectExchange>(1);
  int* selection = ctx.scratch<int>(int64_t{p.rows} * p.kept);
  Parts(p.rows, p.length, p.length >= CudaTuning::kMinSplitSelectLength)
      .launch(ctx, kSelectThreads, radix_select_kernel<Bits>, p, exchange, selection);
  p.selection = selection;
  p.length = p.kept;
  return p;
}

}  // namespace opgraft::sorting
