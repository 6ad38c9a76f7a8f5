// A sum or mean of whole rows with one atomic for each row, where few rows share a target.
//
// Each row of the output gets a short list of its rows in the source, and then gathers them. Rows
// that find the list full are added with atomics on each element. The order of the terms varies
// from run to run, so all are accumulated in float64, as in atomics.cuh.
#pragma once

#include "row_targets.cuh"

namespace opgraft::reducing {

inline constexpr int kSlots = CudaTuning::kListSlots;

template <class T>
struct ListedScatter {
  ScatterProblem<T> p;
  RowTargets targets;
  FastDivmod channels;
  FastDivmod packs;         // In a row.
  int* counts;              // [segments].
  int* lists;               // [kSlots, segments].
  int* overflow_targets;    // [rows], with -1 for a row that is listed or skipped.
  double* overflow_totals;  // [segments, channels], initialised only where a list overflows.
};

template <class T>
__global__ void list_rows_kernel(ListedScatter<T> s) {
  pdl_launch_dependents();
  const int row = blockIdx.x * blockDim.x + threadIdx.x;
  const int target = s.targets[::min(row, s.targets.rows - 1)];
  pdl_wait();
  if (row >= s.targets.rows) return;
  const int slot = target < s.targets.segments ? atomicAdd(s.counts + target, 1) : -1;
  s.overflow_targets[row] = slot >= kSlots ? target : -1;
  if (slot >= 0 && slot < kSlots) s.lists[slot * s.targets.segments + target] = row;
  if (slot == kSlots) {
    for (int i = 0; i < s.channels; ++i) s.overflow_totals[target * s.channels + i] = -0.0;
  }
}

// Each warp takes 32 rows, and its lanes take adjacent elements of them.
template <class T>
__global__ void add_overflow_kernel(ListedScatter<T> s) {
  constexpr int kItems = CudaTuning::kOverflowItemsInFlight;
  pdl_launch_dependents();
  pdl_wait();
  const int lane = threadIdx.x % kWarp;
  const int first_row = blockIdx.x * blockDim.x + threadIdx.x - lane;
  const int own = first_row + lane < s.targets.rows ? s.overflow_targets[first_row + lane] : -1;
  if (__all_sync(~0U, own < 0)) return;
  for (int first = 0; first < s.channels; first += kItems) {
    T terms[kItems];
    int cells[kItems];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      int row = (first + i) * kWarp + lane;
      const int channel = s.channels.divmod(row);
      const int target = __shfl_sync(~0U, own, row);
      cells[i] = target < 0 || row >= kWarp ? -1 : target * s.channels + channel;
      if (cells[i] >= 0) terms[i] = s.p.src[(first_row + row) * s.channels + channel];
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      if (cells[i] >= 0) atomicAdd(s.overflow_totals + cells[i], double{float(terms[i])});
    }
  }
}

// Adds one pack of each of the first `listed` rows in a target's list.
template <class T>
__device__ void add_listed(const ListedScatter<T>& s, int target, int listed, int pack,
                           double (&totals)[kPack<T>]) {
  constexpr int kRows = CudaTuning::kListedRowsInFlight;
  const auto* src = reinterpret_cast<const uint4*>(s.p.src);
#pragma unroll 1
  for (int first = 0; first < listed; first += kRows) {
    int rows[kRows];
    uint4 terms[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i < listed) rows[i] = s.lists[(first + i) * s.targets.segments + target];
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i < listed) terms[i] = src[rows[i] * s.packs + pack];
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      if (first + i >= listed) break;
      const auto values = widen<T>(terms[i]);
#pragma unroll
      for (int j = 0; j < kPack<T>; ++j) totals[j] += values[j];
    }
  }
}

// Each thread writes one pack of the output.
template <class T>
__global__ void __launch_bounds__(CudaTuning::kThreads, CudaTuning::kMinGatherBlocksPerSm<T>)
    gather_rows_kernel(ListedScatter<T> s) {
  constexpr int N = kPack<T>;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x;
  if (thread >= s.p.cells / N) return;
  int target = thread;
  const int pack = s.packs.divmod(target);
  uint4 result = reinterpret_cast<const uint4*>(s.p.x)[thread];
  pdl_wait();
  if (const int count = s.counts[target]; count > 0) {
    const double identity = s.p.reduction.includes_self ? -0.0 : 0.0;
    double totals[N];
#pragma unroll
    for (double& total : totals) total = identity;
    add_listed(s, target, ::min(count, kSlots), pack, totals);
    if (count > kSlots) {
#pragma unroll
      for (int j = 0; j < N; ++j) totals[j] += s.overflow_totals[thread * N + j];
    }
    float sums[N];
#pragma unroll
    for (int j = 0; j < N; ++j) sums[j] = float(totals[j]);
    auto values = bit_cast<Pack<T, N>>(result);
    s.p.reduction.template finish<N>(sums, count, values.items);
    result = bit_cast<uint4>(values);
  }
  reinterpret_cast<uint4*>(s.p.y)[thread] = result;
}

template <class T>
bool is_worth_listing(const ScatterProblem<T>& p) {
  if (!p.may_list_rows) return false;
  const int64_t rows = p.elements / p.inner;
  return is_pack_aligned(p.src, p.inner) && misalignment(p.x) == 0 && misalignment(p.y) == 0 &&
         p.elements <= int64_t{p.cells} * CudaTuning::kMaxMeanListLength &&
         p.elements + p.cells > CudaTuning::kListFixedCost + rows * CudaTuning::kListCostPerRow;
}

template <class T>
void scatter_with_lists(const Cuda& ctx, const ScatterProblem<T>& p) {
  ListedScatter<T> s{p, RowTargets(p), p.inner, p.inner / kPack<T>};
  s.counts = ctx.scratch<int>(s.targets.segments);
  s.lists = ctx.scratch<int>(s.targets.segments * kSlots);
  s.overflow_targets = ctx.scratch<int>(s.targets.rows);
  s.overflow_totals = ctx.scratch<double>(p.cells);

  const auto threads_for = [](int count) {
    constexpr int kThreads = CudaTuning::kThreads;
    return Launch{divide_up(count, kThreads), kThreads, 0, kProgrammaticDependentLaunch};
  };
  // This launch waits for all earlier work, so the kernels may read the inputs before `pdl_wait`.
  clear(ctx, s.counts, s.targets.segments);
  ctx.launch(threads_for(s.targets.rows), list_rows_kernel<T>, s);
  ctx.launch(threads_for(s.targets.rows), add_overflow_kernel<T>, s);
  ctx.launch(threads_for(p.cells / kPack<T>), gather_rows_kernel<T>, s);
}

}  // namespace opgraft::reducing
