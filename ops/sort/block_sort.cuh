// A stable merge sort of short rows in shared memory, with one or more whole rows in each block.
//
// To merge two runs, each element finds its rank in the other run by binary search. Only the first
// `kept` elements of a run can reach the output, so the rest drop out, which makes top-k cheaper.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::sorting {

// How many of the `count` sorted keys come before `key`. `first_step` is a power of two that is
// more than half of `count`.
template <class Key>
__device__ int keys_before(Key key, bool loses_ties, const Key* keys, int count, int first_step) {
  if (!loses_ties && key == 0) return 0;
  const Key largest = loses_ties ? key : key - 1;
  int found = 0;
  for (int step = first_step; step > 0; step >>= 1) {
    if (found + step <= count && keys[found + step - 1] <= largest) found += step;
  }
  return found;
}

// The rank of `keys[own]` among the first run's `count` unsorted keys.
template <class Key>
__device__ int rank_by_counting(const Key* keys, int count, int own) {
  const Key key = keys[own];
  int rank = 0;
#pragma unroll
  for (int i = 0; i < CudaTuning::kFirstRun; ++i) {
    if (i < count) rank += i < own ? keys[i] <= key : keys[i] < key;
  }
  return rank;
}

template <class Bits>
__global__ void __launch_bounds__(CudaTuning::kMaxBlockSortThreads)
    block_sort_kernel(SortProblem p, int rows_per_block, FastDivmod length) {
  using Key = typename Row<Bits>::Key;
  constexpr int kItems = CudaTuning::kMaxShortRow / CudaTuning::kMaxBlockSortThreads;
  const int first_row = blockIdx.x * rows_per_block;
  const int slots = ::min(rows_per_block, p.rows - first_row) * length;
  Key* keys = dynamic_shared<Key>();
  auto* positions = reinterpret_cast<uint16_t*>(keys + slots);

  pdl_wait();
  pdl_launch_dependents();
  int columns[kItems];  // Where each of this thread's slots is in its row.
  Entry<Key> entries[kItems];
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    int row = ::min(threadIdx.x + item * blockDim.x, slots - 1);
    columns[item] = length.divmod(row);
    entries[item] = {Row<Bits>(p, first_row + row).key(columns[item]), columns[item]};
  }
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const int slot = threadIdx.x + item * blockDim.x;
    if (slot < slots) keys[slot] = entries[item].key;
  }
  __syncthreads();

  // Moves each live entry to the slot that `target(item, slot)` returns, or drops it for -1.
  const auto move_entries = [&](const auto& target) {
    int targets[kItems];
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int slot = threadIdx.x + item * blockDim.x;
      targets[item] = slot < slots ? target(item, slot) : -1;
    }
    __syncthreads();
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (targets[item] < 0) continue;
      keys[targets[item]] = entries[item].key;
      positions[targets[item]] = uint16_t(entries[item].position);
    }
    __syncthreads();
  };

  move_entries([&](int item, int slot) {
    const int own = columns[item] & (CudaTuning::kFirstRun - 1);
    return slot - own + rank_by_counting(keys + slot - own, length - columns[item] + own, own);
  });
  for (int run = CudaTuning::kFirstRun; run < length; run *= 2) {
    const int live = ::min(run, p.kept);
    const int first_step = 1 << (31 - __clz(live));
    move_entries([&](int item, int slot) {
      const int column = columns[item];
      const int own = column & (run - 1);
      if (own >= live) return -1;
      entries[item] = {keys[slot], positions[slot]};
      const int other = (column - own) ^ run;
      const int rank = own + keys_before(entries[item].key, other < column,
                                         keys + slot - column + ::min(other, length),
                                         ::min(live, length - other), first_step);
      return slot - (column & (2 * run - 1)) + rank;
    });
  }

#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const int slot = threadIdx.x + item * blockDim.x;
    if (slot >= slots || columns[item] >= p.kept) continue;
    Row<Bits>(p, first_row + length.divide(slot))
        .write(columns[item], {keys[slot], positions[slot]});
  }
}

template <class Bits>
void block_sort(const Cuda& ctx, const SortProblem& p) {
  constexpr int kMaxThreads = CudaTuning::kMaxBlockSortThreads;
  const int sms = multiprocessors();
  const int rows_per_block =
      std::clamp(CudaTuning::kBlockSortElements / p.length, 1, divide_up(p.rows, sms));
  const int blocks = divide_up(p.rows, rows_per_block);
  const int slots = rows_per_block * p.length;
  // Few blocks finish sooner with more threads. Many are faster with more items in each thread.
  const int items = blocks <= sms ? 1 : CudaTuning::kMaxShortRow / kMaxThreads;
  const int threads = std::min(round_up(divide_up(slots, items), kWarp), kMaxThreads);
  const size_t bytes = slots * (sizeof(typename Row<Bits>::Key) + sizeof(uint16_t));
  ctx.launch({blocks, threads, bytes, kProgrammaticDependentLaunch}, block_sort_kernel<Bits>, p,
             rows_per_block, FastDivmod(p.length));
}

}  // namespace opgraft::sorting
