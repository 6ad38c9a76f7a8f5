// The second half of unique: finds the runs of equal rows in their sorted order, and numbers them.
#pragma once

#include <cub/block/block_scan.cuh>
#include <opgraft/device.cuh>

#include "problem.h"
#include "workspace.h"

namespace opgraft::sorting {

// One thread for each block, so that one scan covers the results of all blocks.
inline constexpr int kRunThreads = kMaxRunBlocks;
using RunScan = cub::BlockScan<Runs, kRunThreads, cub::BLOCK_SCAN_WARP_SCANS>;

struct JoinRuns {
  __device__ Runs operator()(Runs a, Runs b) const {
    return {a.count + b.count, ::max(a.last_start, b.last_start)};
  }
};

struct SortedRows {
  const int* order;
  bool* starts_run;
  Runs* by_block;
  int per_block;

  __device__ int begin() const { return blockIdx.x * per_block; }
  __device__ int end(int length) const { return begin() + ::min(per_block, length - begin()); }
};

template <class Bits>
__global__ void __launch_bounds__(kRunThreads) find_runs_kernel(UniqueProblem p, SortedRows rows) {
  __shared__ RunScan::TempStorage scan;
  pdl_wait();
  pdl_launch_dependents();
  Runs runs{};
  for (int i = rows.begin() + threadIdx.x; i < rows.end(p.length); i += kRunThreads) {
    const bool starts_run = i == 0 || p.rows_differ<Bits>(rows.order[i - 1], rows.order[i]);
    rows.starts_run[i] = starts_run;
    if (starts_run) runs = {runs.count + 1, i};
  }
  RunScan(scan).InclusiveScan(runs, runs, JoinRuns{});
  if (threadIdx.x == kRunThreads - 1) rows.by_block[blockIdx.x] = runs;
}

template <class Bits>
__global__ void __launch_bounds__(kRunThreads) write_runs_kernel(UniqueProblem p, SortedRows rows) {
  __shared__ RunScan::TempStorage scan;
  __shared__ Runs in_earlier_blocks;
  pdl_wait();
  Runs earlier = threadIdx.x < gridDim.x ? rows.by_block[threadIdx.x] : Runs{};
  Runs all;
  RunScan(scan).ExclusiveScan(earlier, earlier, Runs{}, JoinRuns{}, all);
  if (threadIdx.x == blockIdx.x) in_earlier_blocks = earlier;
  if (threadIdx.x == 0 && blockIdx.x == 0) *p.count = all.count;
  __syncthreads();
  earlier = in_earlier_blocks;

  const int end = rows.end(p.length);
  for (int tile = rows.begin(); tile < end; tile += kRunThreads) {
    const int i = tile + threadIdx.x;
    const bool starts_run = i < end && rows.starts_run[i];
    const bool ends_run = i < end && (i + 1 == p.length || rows.starts_run[i + 1]);
    const int index = i < end ? rows.order[i] : 0;
    Runs runs = starts_run ? Runs{1, i} : Runs{};
    Runs in_tile;
    RunScan(scan).InclusiveScan(runs, runs, JoinRuns{}, in_tile);
    runs = JoinRuns{}(earlier, runs);
    earlier = JoinRuns{}(earlier, in_tile);

    const int number = runs.count - 1;
    if (i < end) p.inverse[index] = number;
    if (starts_run) p.write_row<Bits>(number, index);
    if (ends_run) p.counts[number] = i + 1 - runs.last_start;
    if (p.is_padded && i < end && i >= all.count) p.write_padding<Bits>(i);
    __syncthreads();
  }
}

template <class Bits>
void write_runs(const Cuda& ctx, const UniqueProblem& p, const int* order) {
  const int per_block = round_up(divide_up(std::max(p.length, 1), kMaxRunBlocks), kRunThreads);
  const SortedRows rows{order, ctx.scratch<bool>(p.length), ctx.scratch<Runs>(kMaxRunBlocks),
                        per_block};
  const int blocks = std::max(divide_up(p.length, per_block), 1);
  const Launch shape{blocks, kRunThreads, 0, kProgrammaticDependentLaunch};
  ctx.launch(shape, find_runs_kernel<Bits>, p, rows);
  ctx.launch(shape, write_runs_kernel<Bits>, p, rows);
}

}  // namespace opgraft::sorting
