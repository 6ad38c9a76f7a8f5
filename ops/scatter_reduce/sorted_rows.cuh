// A scatter of whole rows as a reduction of segments: the rows are sorted by their index first.
#pragma once

#include "../sort/radix_sort.cuh"
#include "problem.h"

namespace opgraft::reducing {

// The rows of the source and of the output are both counted through all batches.
struct RowTargets {
  Targets targets;
  FastDivmod indices;
  FastDivmod length;
  int rows;
  int segments;
  uint32_t* sorted_keys;
  int* order;
};

// The source of the radix sort. A row whose index is out of range sorts behind all segments.
class RowKeys {
 public:
  using Problem = RowTargets;
  using Key = uint32_t;

  __device__ RowKeys(const RowTargets& p, int) : p_(p) {}

  __device__ Key key(int row) const {
    const int batch = p_.length.divide(row);
    const int target = p_.targets[p_.indices.divmod(row)];
    return target < 0 ? p_.segments : batch * p_.targets.extent + target;
  }

  __device__ void write(int rank, sorting::Entry<Key> entry) const {
    p_.sorted_keys[rank] = entry.key;
    p_.order[rank] = entry.position;
  }

 private:
  const RowTargets& p_;
};

// Finds the first row of each segment by binary search.
static __global__ void find_starts_kernel(RowTargets p, int* indptr) {
  pdl_wait();
  pdl_launch_dependents();
  const int segment = blockIdx.x * blockDim.x + threadIdx.x;
  if (segment > p.segments) return;
  int smaller = 0;
  for (int step = 1 << (31 - __clz(p.rows)); step > 0; step >>= 1) {
    if (step <= p.rows - smaller && p.sorted_keys[smaller + step - 1] < segment) smaller += step;
  }
  indptr[segment] = smaller;
}

template <class T>
SegmentProblem<T> as_segments(const Cuda& ctx, const ScatterProblem<T>& p) {
  const int rows = p.elements / p.inner;
  const int segments = p.cells / p.inner;
  const RowTargets targets{p.targets,
                           p.indices,
                           p.length,
                           rows,
                           segments,
                           ctx.scratch<uint32_t>(rows),
                           ctx.scratch<int>(rows)};
  OpgraftTensor indptr{};
  indptr.data = ctx.scratch<int>(segments + 1);

  sorting::RadixSort<RowKeys>(ctx, 1, rows)(ctx, targets);
  constexpr int kThreads = CudaTuning::kThreads;
  ctx.launch({divide_up(segments + 1, kThreads), kThreads, 0, kProgrammaticDependentLaunch},
             find_starts_kernel, targets, static_cast<int*>(indptr.data));
  return {p.src,  In<int32_t>(indptr), targets.order, p.x, p.y, p.reduction, 1, rows, segments,
          p.inner};
}

}  // namespace opgraft::reducing
