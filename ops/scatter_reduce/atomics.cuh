// A scatter with atomics, in three kernels: initialise the accumulators, add to them, and finish.
//
// Sums and products of floats are accumulated in float64. That has 29 bits to spare, so the order
// of the updates almost never shows in the rounded result. Maxima and minima use integer atomics.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::reducing {

// Keeps an accumulator of T in 64 bits.
template <class T>
struct AtomicTotal {
  using A = Accumulator<T>;
  using Word = long long;
  using Unsigned = unsigned long long;
  static constexpr bool kIsFloat = !std::is_integral_v<T>;

  Operation operation;

  __device__ bool is_extremum() const {
    return operation == Operation::max || operation == Operation::min;
  }

  __device__ Word encode(A value) const {
    if constexpr (kIsFloat) {
      if (!is_extremum()) return __double_as_longlong(value);
      // Integers in the order of the floats, with a NaN at the end that wins.
      const int nan = operation == Operation::max ? INT32_MAX : -1;
      const int bits = is_nan(value) ? nan : __float_as_int(value);
      return bits < 0 ? bits ^ INT32_MAX : bits;
    } else {
      return value;
    }
  }

  __device__ A decode(Word word) const {
    if constexpr (kIsFloat) {
      if (!is_extremum()) return float(__longlong_as_double(word));
      return __int_as_float(word < 0 ? int(word) ^ INT32_MAX : int(word));
    } else {
      return A(word);
    }
  }

  __device__ void update(Word* total, A term) const {
    const Word word = encode(term);
    if (operation == Operation::max) {
      atomicMax(total, word);
    } else if (operation == Operation::min) {
      atomicMin(total, word);
    } else if (operation == Operation::product) {
      multiply(reinterpret_cast<Unsigned*>(total), word);
    } else if constexpr (kIsFloat) {
      atomicAdd(reinterpret_cast<double*>(total), double{term});
    } else {
      atomicAdd(reinterpret_cast<Unsigned*>(total), Unsigned(word));
    }
  }

 private:
  // There is no instruction for it. A thread takes the total out, leaving 1, and puts the product
  // back. If another thread has put something there meanwhile, it takes that along in a further
  // round. Unlike a compare-and-swap loop, each round reduces the number of pending factors.
  __device__ static void multiply(Unsigned* total, Unsigned factor) {
    const Unsigned one = kIsFloat ? Unsigned(__double_as_longlong(1.0)) : 1;
    while (factor != one) {
      const Unsigned taken = atomicExch(total, one);
      const double product = __longlong_as_double(taken) * __longlong_as_double(factor);
      factor =
          atomicExch(total, kIsFloat ? Unsigned(__double_as_longlong(product)) : taken * factor);
    }
  }
};

template <class T>
struct AtomicScatter {
  static constexpr int kItems = CudaTuning::kAtomicItemsPerThread;
  static constexpr int kTile = kItems * CudaTuning::kThreads;

  ScatterProblem<T> p;
  FastDivmod extents[OPGRAFT_MAX_RANK];
  long long* totals;
  int* counts;     // Null if the result does not depend on the number of terms.
  bool is_sparse;  // Whether to visit only the cells that the source reaches.

  __device__ static int element(int item) {
    return blockIdx.x * kTile + item * CudaTuning::kThreads + threadIdx.x;
  }

  // The cell that an element of the source goes to, or -1.
  __device__ int target_of(int element) const {
    int rest = ::min(element, p.elements - 1);
    int offset = 0;
    int cell = 0;
#pragma unroll
    for (int axis = 0; axis < OPGRAFT_MAX_RANK; ++axis) {
      const int position = extents[axis].divmod(rest);
      offset += position * p.axes[axis].index_stride;
      cell += position * p.axes[axis].cell_stride;
      if (axis + 1 == p.rank) break;
    }
    const int target = p.targets[offset];
    return target < 0 || element >= p.elements ? -1 : cell + target * p.inner;
  }

  // Several threads may visit one cell of a sparse scatter. They all write the same values.
  __device__ int visited_cell(int item) const {
    if (is_sparse) return target_of(element(item));
    return element(item) < p.cells ? element(item) : -1;
  }
};

// The whole grid copies x to y, both of which are aligned.
template <class T>
__device__ void copy_cells(const ScatterProblem<T>& p) {
  const int thread = blockIdx.x * CudaTuning::kThreads + threadIdx.x;
  const int packs = p.cells / kPack<T>;
  for (int pack = thread; pack < packs; pack += gridDim.x * CudaTuning::kThreads) {
    reinterpret_cast<uint4*>(p.y)[pack] = reinterpret_cast<const uint4*>(p.x)[pack];
  }
  if (thread < p.cells % kPack<T>) p.y[packs * kPack<T> + thread] = p.x[packs * kPack<T> + thread];
}

template <class T>
__global__ void initialise_kernel(AtomicScatter<T> s, bool copies_cells) {
  pdl_wait();  // The next kernels read the op's inputs at once, so they must be complete by then.
  pdl_launch_dependents();
  if (copies_cells) copy_cells(s.p);
  const Reduction& reduction = s.p.reduction;
  const long long identity =
      AtomicTotal<T>{reduction.operation}.encode(reduction.identity<Accumulator<T>>());
#pragma unroll
  for (int item = 0; item < s.kItems; ++item) {
    const int cell = s.visited_cell(item);
    if (cell < 0) continue;
    s.totals[cell] = identity;
    if (s.counts) s.counts[cell] = 0;
  }
}

// This kernel and the next load the op's inputs while the kernel before them still runs.
template <class T>
__global__ void accumulate_kernel(AtomicScatter<T> s) {
  pdl_launch_dependents();
  int cells[s.kItems];
  T terms[s.kItems];
#pragma unroll
  for (int item = 0; item < s.kItems; ++item) {
    terms[item] = s.p.src[::min(s.element(item), s.p.elements - 1)];
    cells[item] = s.target_of(s.element(item));
  }
  pdl_wait();
#pragma unroll
  for (int item = 0; item < s.kItems; ++item) {
    const int cell = cells[item];
    if (cell < 0) continue;
    AtomicTotal<T>{s.p.reduction.operation}.update(s.totals + cell, Accumulator<T>(terms[item]));
    if (s.p.reduction.is_mean) {
      atomicAdd(s.counts + cell, 1);
    } else if (s.counts) {
      s.counts[cell] = 1;
    }
  }
}

template <class T>
__global__ void finish_kernel(AtomicScatter<T> s) {
  pdl_launch_dependents();
  int cells[s.kItems];
  T selves[s.kItems];
#pragma unroll
  for (int item = 0; item < s.kItems; ++item) {
    cells[item] = s.visited_cell(item);
    selves[item] = s.p.x[::max(cells[item], 0)];
  }
  pdl_wait();
  long long words[s.kItems];
  int counts[s.kItems];
#pragma unroll
  for (int item = 0; item < s.kItems; ++item) {
    words[item] = cells[item] < 0 ? 0 : s.totals[cells[item]];
    counts[item] = cells[item] < 0 || !s.counts ? 1 : s.counts[cells[item]];
  }
#pragma unroll
  for (int item = 0; item < s.kItems; ++item) {
    if (cells[item] < 0) continue;
    auto total = AtomicTotal<T>{s.p.reduction.operation}.decode(words[item]);
    if (counts[item] > 0) s.p.reduction.template finish<1>(&total, counts[item], selves + item);
    s.p.y[cells[item]] = selves[item];
  }
}

template <class T>
void scatter_with_atomics(const Cuda& ctx, const ScatterProblem<T>& p) {
  AtomicScatter<T> s{p};
  const int sparse_ratio =
      p.indices < p.elements ? CudaTuning::kSparseRatioOfRows : CudaTuning::kSparseRatioOfElements;
  s.is_sparse = p.elements == 0 || p.elements < p.cells / sparse_ratio;
  // The cells that a sparse scatter does not visit keep x. A memcpy cannot overlap a kernel, so the
  // first kernel copies them if it can.
  const bool copies_cells =
      s.is_sparse && p.elements > 0 && misalignment(p.x) == 0 && misalignment(p.y) == 0;
  if (s.is_sparse && !copies_cells) {
    check_cuda(
        cudaMemcpyAsync(p.y, p.x, p.cells * sizeof(T), cudaMemcpyDeviceToDevice, ctx.stream()));
  }
  if (p.elements == 0) return;
  for (int axis = 0; axis < p.rank; ++axis) s.extents[axis] = p.axes[axis].extent;
  s.totals = ctx.scratch<long long>(p.cells);
  if (p.reduction.is_mean || !(p.reduction.includes_self || s.is_sparse)) {
    s.counts = ctx.scratch<int>(p.cells);
  }

  constexpr int kThreads = CudaTuning::kThreads;
  const int for_source = divide_up(p.elements, s.kTile);
  const int for_cells = s.is_sparse ? for_source : divide_up(p.cells, s.kTile);
  const int for_copy = copies_cells ? divide_up(p.cells, kPack<T> * kThreads) : 0;
  ctx.launch({std::max(for_cells, for_copy), kThreads, 0, kProgrammaticDependentLaunch},
             initialise_kernel<T>, s, copies_cells);
  ctx.launch({for_source, kThreads, 0, kProgrammaticDependentLaunch}, accumulate_kernel<T>, s);
  ctx.launch({for_cells, kThreads, 0, kProgrammaticDependentLaunch}, finish_kernel<T>, s);
}

}  // namespace opgraft::reducing
