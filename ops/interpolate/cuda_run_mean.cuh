// The kernel for mode `area` if each window is one long run of memory, as in global pooling. With
// no rows to find and no edges to mask, its loop only loads and adds.
#pragma once

#include "cuda_tools.cuh"

namespace opgraft::resize {

inline constexpr int kMaxRunThreads = 1024;

// A block, or a cluster of blocks, takes one run. A block's warps are a multiple of the channels.
struct Runs {
  int length;  // In elements, with the channels interleaved.
  FastDivmod channels;
  int cluster_log2;
  float scale;    // One over the pixels of a run.
  bool is_small;  // Whether the next kernel's blocks fit beside this grid.
};

__device__ inline float sum_over_warp(float value) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// Sums every `stride`-th pack in [first, end). Partial sums keep the rounding error small.
template <class T>
__device__ Values<kPack<T>> sum_packs(const T* x, int first, int end, int stride) {
  constexpr int kBatch = CudaTuning::kRunPacksInFlight;
  constexpr int kBatchesPerPart = 8;
  Values<kPack<T>> total{};
  while (first < end) {
    Values<kPack<T>> part{};
#pragma unroll 1
    for (int b = 0; b < kBatchesPerPart && first < end; ++b) {
      uint4 batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, first += stride) {
        if (first < end) batch[i] = load_pack(advance(reinterpret_cast<const uint4*>(x), first));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) part.add(1, widen<T>(batch[i]));
    }
    total.add(1, part);
  }
  return total;
}

template <class T>
__global__ void __launch_bounds__(kMaxRunThreads, 1)
    run_mean_kernel(Runs p, const T* __restrict__ x, T* __restrict__ y) {
  __shared__ float warp_sums[(kMaxRunThreads / kWarp) << CudaTuning::kMaxClusterLog2];
  const int run = blockIdx.x >> p.cluster_log2;
  const int rank = blockIdx.x - (run << p.cluster_log2);
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int warps = blockDim.x / kWarp;
  x += run * p.length;
  const int head = -misalignment(x) & (kPack<T> - 1);
  const int packs = (p.length - head) / kPack<T>;

  // Counted from the first whole pack, a warp sums the elements that equal `phase` modulo the
  // channels.
  int group = warp;
  const int phase = p.channels.divmod(group);
  const int channel = head + phase - p.channels.divide(head + phase) * p.channels;
  const bool writes = rank == 0 && group == 0;
#if __CUDA_ARCH__ >= 900
  if (p.cluster_log2 > 0) asm volatile("barrier.cluster.arrive.relaxed;");
#endif
  pdl_wait();
  if (p.is_small) pdl_launch_dependents();

  // Half of the lanes look for an element before the whole packs, and half for one after them.
  const bool is_front = lane < kWarp / 2;
  const int edge =
      channel + (is_front ? lane * p.channels : p.length - (kWarp - lane) * p.channels);
  const bool has_edge = writes && (is_front ? edge < head : edge >= head + packs * kPack<T>);
  const T outside_packs = has_edge ? x[edge] : T{};

  // The stride is a multiple of the channels, so each of a thread's sums has one channel.
  struct alignas(16) Sums {
    Values<kPack<T>> values;
  };
  dynamic_shared<Sums>()[threadIdx.x] = {
      sum_packs(x + head, rank * blockDim.x + threadIdx.x, packs, blockDim.x << p.cluster_log2)};
  __syncthreads();
  const float* sums = dynamic_shared<float>() + (group * kWarp + lane) * p.channels + phase;
  float sum = outside_packs;
#pragma unroll
  for (int i = 0; i < kPack<T>; ++i) sum += sums[i * blockDim.x];
  sum = sum_over_warp(sum);

  // The first block collects the sums of all warps.
  if (p.cluster_log2 == 0) {
    if (lane == 0) warp_sums[warp] = sum;
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_wait();  // The first block has started, so its shared memory exists.
    auto* target = static_cast<float*>(__cluster_map_shared_rank(warp_sums, 0));
    if (lane == 0) target[rank * warps + warp] = sum;
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
  }
  if (!writes) return;
  sum = 0;
#pragma unroll 1
  for (int i = lane * p.channels + phase; i < warps << p.cluster_log2; i += kWarp * p.channels) {
    sum += warp_sums[i];
  }
  sum = sum_over_warp(sum);
  if (lane == 0) y[run * p.channels + channel] = sum * p.scale;
}

// Averages each of `runs` consecutive runs of `pixels` pixels. Launches nothing and returns false
// if they are too short, or have too many channels.
template <class T>
bool try_run_means(const Cuda& ctx, int runs, int pixels, int channels, const T* x, T* y) {
  const int packs = pixels * channels / kPack<T>;
  if (channels > kMaxRunThreads / kWarp || packs < CudaTuning::kMinRunPacks ||
      packs < CudaTuning::kMinRunPacksPerChannel * channels) {
    return false;
  }
  const auto kernel = run_mean_kernel<T>;
  const int sms = multiprocessors();
  const int batches = divide_up(packs, CudaTuning::kRunPacksInFlight);
  const int max_cluster_log2 = compiled_for(kernel) >= 90 ? CudaTuning::kMaxClusterLog2 : 0;
  int cluster_log2 = 0;
  while (cluster_log2 < max_cluster_log2 && runs << (cluster_log2 + 1) <= sms &&
         batches > CudaTuning::kUsualRunThreads << cluster_log2) {
    ++cluster_log2;
  }

  // Each thread takes one batch, unless that makes the block too large.
  const int blocks = runs << cluster_log2;
  const int max_threads = 2 * blocks <= sms ? kMaxRunThreads : CudaTuning::kMaxRunThreadsOnBusyGpu;
  const int unit = kWarp * channels;
  const int threads =
      unit * std::min(divide_up(batches, unit << cluster_log2), std::max(max_threads / unit, 1));
  const bool is_small = int64_t{blocks} * threads <= CudaTuning::kPoolingThreadsPerSm * sms;
  ctx.launch({blocks, threads, sizeof(float) * kPack<T> * threads, kProgrammaticDependentLaunch,
              1 << cluster_log2},
             kernel, Runs{pixels * channels, channels, cluster_log2, 1 / float(pixels), is_small},
             x, y);
  return true;
}

}  // namespace opgraft::resize
