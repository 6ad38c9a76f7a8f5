// What the tensor-core kernels share: the part of y that a block computes, and its epilogue.
//
// A call with too few tiles to fill the GPU also splits the GEMM's depth (split-K). blockIdx.y is
// then a block's share of the depth. The blocks of one tile form a cluster, and add up their sums
// through distributed shared memory, in a fixed order and without a workspace.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "wgmma.cuh"

namespace opgraft::deform {

// The main loop's columns, and afterwards the results.
extern __shared__ __align__(warpgroup::kSwizzleBytes) uint4 swizzled_memory[];
// An upper bound on a kernel's static shared memory, with the padding that aligns the above.
inline constexpr size_t kStaticSharedBytes = size_t{2} * warpgroup::kSwizzleBytes;

// The distance between the rows of the results in shared memory, one row per output channel.
// It is padded, so that a warp's stores are free of bank conflicts.
template <class Tile>
inline constexpr int kResultPitch = Tile::kPixels + 8;

// Keeps the bytes of a pixel of x within an int.
inline constexpr int kMaxTensorCoreChannels = 1 << 28;

// Clusters exist from sm_90 on, and every such GPU allows this size.
inline int max_splits(int architecture) { return architecture >= 90 ? 8 : 1; }

// Partial sums stay in fp32.
template <class T, class Tile>
size_t result_bytes(const Problem<T>& p, int splits) {
  const int rows = std::min(Tile::kOutputs, p.group_outputs());
  return (splits > 1 ? sizeof(float) : sizeof(T)) * rows * kResultPitch<Tile>;
}

template <class Tile, class T>
int64_t count_tiles(const Problem<T>& p) {
  return int64_t{divide_up(p.images * p.out_pixels(), Tile::kPixels)} * p.groups *
         divide_up(p.group_outputs(), Tile::kOutputs);
}

__device__ inline int lane() { return threadIdx.x % kWarp; }

template <class T, class Tile>
class Block {
 public:
  int group;
  int within_group;  // The first output channel, relative to the group.
  int outputs;
  int first_out_pixel;  // In the order of `Problem::out_pixel_at`.
  int pixels;

  // Also lists the block's pixels in `out_pixels`, with a barrier. Past the end of y, the last
  // pixel repeats.
  __device__ Block(const Problem<T>& p, const FastDivmod& output_blocks, const FastDivmod& groups,
                   OutputPixel* out_pixels)
      : p_(p), out_pixels_(out_pixels) {
    int index = blockIdx.x;
    within_group = output_blocks.divmod(index) * Tile::kOutputs;
    group = groups.divmod(index);
    first_output_ = group * p.group_outputs() + within_group;
    outputs = ::min(Tile::kOutputs, p.group_outputs() - within_group);
    first_out_pixel = index * Tile::kPixels;
    pixels = ::min(Tile::kPixels, p.images * p.out_pixels() - first_out_pixel);
    if (threadIdx.x < Tile::kPixels) {
      out_pixels[threadIdx.x] =
          p.out_pixel_at(first_out_pixel + ::min(int(threadIdx.x), pixels - 1));
    }
    __syncthreads();
  }

  // Stores a warp's mma accumulators in shared memory: those of 16 output channels from
  // `first_output` on, and of 8 * N pixels from `first_pixel` on. Both count within the block.
  template <int N>
  __device__ void store(const float (&sums)[N][4], int first_output, int first_pixel) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int output = first_output + 8 * half + lane() / 4;
      if (output >= outputs) break;
      const int at = output * kPitch + first_pixel + 2 * (lane() % 4);
      if (is_split()) {
#pragma unroll
        for (int n = 0; n < N; ++n) {
          *reinterpret_cast<float2*>(results<float>() + at + 8 * n) = {sums[n][2 * half],
                                                                       sums[n][2 * half + 1]};
        }
        continue;
      }
      const float bias = p_.bias_of(first_output_ + output);
#pragma unroll
      for (int n = 0; n < N; ++n) {
        *reinterpret_cast<Pack<T, 2>*>(results<T>() + at + 8 * n) = {
            T(p_.activate(sums[n][2 * half] + bias)), T(p_.activate(sums[n][2 * half + 1] + bias))};
      }
    }
  }

  // Writes what the warps have stored to y. All threads call it.
  __device__ void finish() const {
#if __CUDA_ARCH__ >= 900
    if (is_split()) {
      const int share = divide_up(outputs, int(gridDim.y));
      const int begin = blockIdx.y * share;
      const int end = ::min(begin + share, outputs);
      cluster_barrier();
      add_partial_sums(begin, end);
      cluster_barrier();  // No block may exit while another reads its shared memory.
      return copy_out(results<float>(), begin, end);
    }
#endif
    __syncthreads();
    copy_out(results<T>(), 0, outputs);
  }

 private:
  static constexpr int kPitch = kResultPitch<Tile>;

  __device__ static bool is_split() { return gridDim.y > 1; }

  template <class Result>
  __device__ static Result* results() {
    return reinterpret_cast<Result*>(swizzled_memory);
  }

#if __CUDA_ARCH__ >= 900
  __device__ static void cluster_barrier() {
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
  }

  // Completes these output channels, in this block's own shared memory.
  __device__ void add_partial_sums(int begin, int end) const {
    using Sums = Pack<float, 4>;
    constexpr int kPerRow = Tile::kPixels / 4;
    for (int i = begin * kPerRow + threadIdx.x; i < end * kPerRow; i += Tile::kWarps * kWarp) {
      auto* own = reinterpret_cast<Sums*>(results<float>() + i / kPerRow * kPitch) + i % kPerRow;
      const float bias = p_.bias_of(first_output_ + i / kPerRow);
      Sums total{};
      for (int rank = 0; rank < gridDim.y; ++rank) {
        const Sums part = *static_cast<const Sums*>(__cluster_map_shared_rank(own, rank));
        for (int j = 0; j < 4; ++j) total.items[j] += part.items[j];
      }
      for (float& sum : total.items) sum = p_.activate(sum + bias);
      *own = total;
    }
  }
#endif

  // In either layout, a warp's lanes write adjacent elements, so that the stores coalesce.
  template <class Result>
  __device__ void copy_out(const Result* from, int begin, int end) const {
    const int warp = threadIdx.x / kWarp;
    if (p_.y_channels_last) {
#pragma unroll 1
      for (int pixel = warp; pixel < pixels; pixel += Tile::kWarps) {
        T* to = &p_.y_at(out_pixels_[pixel], first_output_);
#pragma unroll CudaTuning::kCopyOutUnroll
        for (int o = begin + lane(); o < end; o += kWarp) to[o] = from[o * kPitch + pixel];
      }
      return;
    }
    const int plane = p_.out_pixels();
#pragma unroll 1
    for (int pixel = lane(); pixel < pixels; pixel += kWarp) {
      T* to = &p_.y_at(out_pixels_[pixel], first_output_);
#pragma unroll CudaTuning::kCopyOutUnroll
      for (int o = begin + warp; o < end; o += Tile::kWarps) {
        to[int64_t{o} * plane] = from[o * kPitch + pixel];
      }
    }
  }

  const Problem<T>& p_;
  const OutputPixel* out_pixels_;
  int first_output_;
};

// Runs any call that the kernel of implicit_gemm.cuh cannot take.
template <class T>
void convolve_unpacked(const Cuda& ctx, const Problem<T>& p);

// Runs the call as an explicit GEMM, or returns false if that does not suit it. Its channels must
// fill packs.
template <class T>
bool try_explicit_gemm(const Cuda& ctx, const Problem<T>& p, int max_splits);

}  // namespace opgraft::deform
