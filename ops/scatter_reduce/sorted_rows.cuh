// A scatter of whole rows as a reduction of segments: the rows are sorted by their index first.
#pragma once

#include "../sort/radix_sort.cuh"
#include "row_targets.cuh"

namespace opgraft::reducing {

struct RowSort {
  RowTargets targets;
  uint32_t* sorted_keys;
  int* order;
};

// The source of the radix sort. A row whose index is out of range sorts behind all segments.
class RowKeys {
 public:
  using Problem = RowSort;
  using Key = uint32_t;

  // The next kernel prefetches while the sort runs.
  __device__ RowKeys(const RowSort& p, int) : p_(p) { pdl_launch_dependents(); }

  __device__ Key key(int row) const { return p_.targets[row]; }
  __device__ Key max_key() const { return p_.targets.segments; }

  __device__ void write(int rank, sorting::Entry<Key> entry) const {
    p_.sorted_keys[rank] = entry.key;
    p_.order[rank] = entry.position;
  }

 private:
  const RowSort& p_;
};

}  // namespace opgraft::reducing

template <>
struct opgraft::sorting::RadixSortOptions<opgraft::reducing::RowKeys> {
  static constexpr bool kHasMaxKey = true;
  static constexpr int kMaxThreads = reducing::CudaTuning::kSortLaunchBound;
  static constexpr int kMinBlocksPerSm = 1;
};

namespace opgraft::reducing {

// Brings the start of a tensor into the L2 cache, from sm_90 on.
class Prefetch {
 public:
  template <class T>
  Prefetch(const T* data, int count, int max_bytes)
      : data_(reinterpret_cast<const char*>(data)),
        bytes_(misalignment(data) ? 0 : int(std::min<int64_t>(count * sizeof(T), max_bytes))) {}

  int bytes() const { return bytes_; }

  // One thread in each of the first `blocks` blocks calls it.
  __device__ void run([[maybe_unused]] int blocks) const {
#if __CUDA_ARCH__ >= 900
    constexpr int kStep = CudaTuning::kPrefetchStepBytes;
    for (int offset = blockIdx.x * kStep; offset + kStep <= bytes_; offset += blocks * kStep) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data_ + offset), "n"(kStep));
      const long long issued = clock64();
      while (clock64() - issued < CudaTuning::kPrefetchStepCycles) continue;
    }
#endif
  }

 private:
  const char* data_;
  int bytes_;
};

// The number of sorted keys below `key`. Each step of the search loads its probes together.
__device__ inline int count_smaller(const RowSort& p, uint32_t key) {
  constexpr int kBits = CudaTuning::kSearchBits;
  const int rows = p.targets.rows;
  int smaller = 0;
  for (int step = 1 << ((31 - __clz(rows)) / kBits * kBits); step > 0; step >>= kBits) {
    int steps = 0;
#pragma unroll
    for (int i = 1; i < 1 << kBits; ++i) {
      steps += p.sorted_keys[::min(smaller + i * step, rows) - 1] < key;
    }
    smaller = ::min(smaller + steps * step, rows);
  }
  return smaller;
}

// Finds the first row of each segment. Until the sort has ended, which leaves the memory bus idle,
// it prefetches what the reduction will read.
static __global__ void find_starts_kernel(RowSort p, int* indptr, Prefetch src, Prefetch x,
                                          int prefetching_blocks) {
  if (blockIdx.x < prefetching_blocks && threadIdx.x == 0) {
    src.run(prefetching_blocks);
    x.run(prefetching_blocks);
  }
  pdl_wait();
  pdl_launch_dependents();
  const int segment = blockIdx.x * blockDim.x + threadIdx.x;
  if (segment <= p.targets.segments) indptr[segment] = count_smaller(p, segment);
}

template <class T>
SegmentProblem<T> as_segments(const Cuda& ctx, const ScatterProblem<T>& p) {
  const RowTargets targets(p);
  const int rows = targets.rows;
  const int segments = targets.segments;
  const RowSort sort{targets, ctx.scratch<uint32_t>(rows), ctx.scratch<int>(rows)};
  OpgraftTensor indptr{};
  indptr.data = ctx.scratch<int>(segments + 1);

  const Prefetch src(p.src, p.elements, CudaTuning::kMaxPrefetchBytes);
  const Prefetch x(p.x, p.cells, CudaTuning::kMaxPrefetchBytes - src.bytes());
  constexpr int kThreads = CudaTuning::kThreads;
  const int sms = multiprocessors();
  const int blocks = std::max(divide_up(segments + 1, kThreads), sms);
  sorting::RadixSort<RowKeys>(ctx, 1, rows)(ctx, sort);
  ctx.launch({blocks, kThreads, 0, kProgrammaticDependentLaunch}, find_starts_kernel, sort,
             static_cast<int*>(indptr.data), src, x, sms);
  return {p.src,  In<int32_t>(indptr), sort.order, p.x, p.y, p.reduction, 1, rows, segments,
          p.inner};
}

}  // namespace opgraft::reducing
