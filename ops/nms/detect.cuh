// `detection_nms` on CUDA. One kernel, on the whole GPU, lists the scores above the threshold. In
// the second, one block per image takes these candidates by descending score, and stops when it has
// kept enough. `multiclass_nms` runs both with each class as an image, and then a third kernel.
#pragma once

#include "sorted_batches.cuh"

namespace opgraft::nms {

inline constexpr int kListThreads = CudaTuning::kListThreads;
inline constexpr int kGatherThreads = CudaTuning::kGatherThreads;

// The workspace. `sizes` and `seen` must start as 0.
struct CandidateLists {
  int* sizes;  // The number of candidates of each image.
  int* seen;   // The number of candidates processed so far, as [image, class].
  Key* keys;
  void* kept;
};

// Stream compaction, with N scores per thread. The order of the list varies from run to run, but
// the result does not, since the keys are sorted later.
template <class Problem, int N>
__global__ void __launch_bounds__(kListThreads)
    list_candidates(const __grid_constant__ Problem p, CandidateLists lists,
                    FastDivmod blocks_per_image) {
  using T = typename Problem::Score;
  pdl_launch_dependents();
  int image = blockIdx.x;
  const int first = (blocks_per_image.divmod(image) * kListThreads + threadIdx.x) * N;
  const T* scores = p.scores_of(image);
  Pack<T, N> pack{};
  unsigned passing = 0;
  if (first < p.scores_per_image()) {
    pack = *reinterpret_cast<const Pack<T, N>*>(scores + first);
#pragma unroll
    for (int i = 0; i < N; ++i) passing |= unsigned{p.passes(pack.items[i])} << i;
  }
  pdl_wait();
  if (!__any_sync(~0U, passing != 0)) return;
  for (unsigned rest = passing; rest != 0; rest &= rest - 1) {
    if (!p.is_candidate(scores, first + __ffs(rest) - 1)) passing &= ~(rest & -rest);
  }

  const int lane = threadIdx.x % kWarp;
  const int inclusive_sum = warp_inclusive_sum(__popc(passing));
  const int start = lane == kWarp - 1 ? atomicAdd(&lists.sizes[image], inclusive_sum) : 0;
  Key* to = lists.keys + int64_t{image} * p.scores_per_image() +
            __shfl_sync(~0U, start, kWarp - 1) + inclusive_sum;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if ((passing >> i & 1) != 0) *--to = p.key(pack.items[i], first + i);
  }
}

// Whether this thread's candidate is among the best `candidates_per_class` of its class.
template <class T>
__device__ bool is_within_quota(const DetectionProblem<T>& p, Key key, int* seen, int* labels) {
  const int label = key == 0 ? -1 : index_of(key) % p.classes;
  int better = key == 0 ? 0 : __ldcg(seen + label);
  labels[threadIdx.x] = label;
  __syncthreads();
  if (key == 0) return false;
  atomicAdd(seen + label, 1);
  if (better + int(threadIdx.x) < p.candidates_per_class) return true;
  for (int i = 0; i < threadIdx.x; ++i) better += labels[i] == label;
  return better < p.candidates_per_class;
}

template <class Problem, class Box>
__global__ void __launch_bounds__(kThreads)
    select_detections(const __grid_constant__ Problem p, CandidateLists lists) {
  static_assert(sizeof(Entry<Box>) <= kKeptBytes);
  __shared__ SortedBatches::Shared sorting;
  __shared__ typename BlockNms<Box, Problem::kIsDetection>::Shared shared;
  __shared__ int indices[kThreads];
  const int image = blockIdx.x;
  const int max_count = ::min(p.capacity, p.scores_per_image());
  auto* kept = static_cast<Entry<Box>*>(lists.kept) + int64_t{image} * max_count;
  pdl_wait();
  const int candidates = lists.sizes[image];
  SortedBatches batches(sorting, lists.keys + int64_t{image} * p.scores_per_image(), candidates);

  int count = 0;
  while (count < max_count && !batches.is_empty()) {
    const Key key = batches.next();
    const int index = key == 0 ? 0 : index_of(key);
    bool is_alive = key != 0;
    if constexpr (Problem::kIsDetection) {
      int* seen = lists.seen + int64_t{image} * p.classes;
      if (candidates > p.candidates_per_class) {
        is_alive = is_within_quota(p, key, seen, sorting.histogram);
      }
    }
    const Entry<Box> own{p.template box<Box>(image, index), p.group_of(index)};
    BlockNms<Box, Problem::kIsDetection> block_nms(shared, own, is_alive, p.iou_threshold);
    for (int first = 0; first < count; first += kStagedBoxes) {
      const int staged = ::min(kStagedBoxes, count - first);
      if (threadIdx.x < staged) shared.staged[threadIdx.x] = kept[first + threadIdx.x];
      __syncthreads();
      block_nms.compare_with_staged(staged);
      __syncthreads();
    }
    const int before = count;
    count = block_nms.resolve(before, max_count, [&](int row) {
      kept[row] = own;
      indices[row - before] = index;
    });
    __syncthreads();
    if (before + threadIdx.x < count) p.write(image, before + threadIdx.x, indices[threadIdx.x]);
  }
  if (threadIdx.x == 0) p.counts[image] = count;
  if constexpr (Problem::kIsDetection) {
    for (int row = count + threadIdx.x; row < p.capacity; row += kThreads) p.write(image, row, -1);
  }
}

// Concatenates the lists' kept boxes. Each block takes `lists_per_block` consecutive lists.
template <class T>
__global__ void __launch_bounds__(kGatherThreads)
    gather_selected(const __grid_constant__ MulticlassProblem<T> p, int lists_per_block) {
  __shared__ int earlier_rows;
  const int first = blockIdx.x * lists_per_block;
  if (threadIdx.x == 0) earlier_rows = 0;
  __syncthreads();
  pdl_wait();
  int sum = 0;
  for (int list = threadIdx.x; list < first; list += kGatherThreads) sum += p.counts[list];
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) atomicAdd(&earlier_rows, sum);
  __syncthreads();

  int first_row = earlier_rows;
  for (int list = first; list < ::min(first + lists_per_block, p.lists); ++list) {
    const int count = p.counts[list];
    for (int row = threadIdx.x; row < count; row += kGatherThreads) p.select(list, row, first_row);
    first_row += count;
  }
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) *p.total = first_row;
}

}  // namespace opgraft::nms
