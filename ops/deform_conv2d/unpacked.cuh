// The tensor-core kernel for channels that do not fill 16-byte packs, such as an RGB image or many
// small offset groups. It reads x element by element in either layout, and the weights as they are,
// so it needs no workspace. The GEMM's depth runs over channels and taps, in the weights' own
// order, so no channel is padded. A block samples a chunk of that depth, and then multiplies it.
#pragma once

#include <opgraft/mma.cuh>

#include "block.cuh"
#include "chunk.cuh"

namespace opgraft::deform {

// The warps form a grid, with `WarpColumns` of them side by side along the output pixels.
template <int Outputs, int Pixels, int WarpColumns, int BlocksPerSm>
struct UnpackedTile {
  static constexpr int kOutputs = Outputs;
  static constexpr int kPixels = Pixels;
  static constexpr int kWarps = CudaTuning::kUnpackedWarps;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  static constexpr int kWarpRows = kWarps / WarpColumns;
  static constexpr int kPixelsPerWarp = Pixels / WarpColumns;
  static constexpr int kTilesPerWarp = Outputs / kTileOutputs / kWarpRows;
  static constexpr int kPitch = kChunkPitch<Pixels>;
};

struct UnpackedPlan : ChunkPlan {
  int split_channels;        // The channels of one block.
  FastDivmod output_blocks;  // Per group.
  FastDivmod groups;
};

// One pack of a filter's weights, from `k` on. It reads as zeros from `depth` on.
template <class T>
__device__ uint4 load_weights(const T* filter, int k, int depth) {
  if (k + kPack<T> <= depth && misalignment(filter) == 0) return load_pack(filter + k);
  Pack<T, kPack<T>> pack{};
#pragma unroll
  for (int i = 0; i < kPack<T>; ++i) {
    if (k + i < depth) pack.items[i] = filter[k + i];
  }
  return bit_cast<uint4>(pack);
}

// A warp's accumulators. Its tiles of output channels alternate with those of the other warps, so
// that all have work even if the block has few output channels.
template <class T, class Tile>
class UnpackedSums {
 public:
  __device__ UnpackedSums(const Problem<T>& p, const Block<T, Tile>& block)
      : block_(block),
        filter_size_(p.group_channels() * p.taps()),
        filters_(p.weight + (block.group * p.group_outputs() + block.within_group) * filter_size_) {
  }

  // Adds the products of a chunk that starts at `start` along the depth. The order of the depth
  // within an mma instruction is free, so each lane takes a whole pack of both operands.
  __device__ void add(const uint32_t* columns, int start, int depth) {
    const int own = lane() % 4 * kPack<T>;
    columns += first_pixel() + lane() / 4;
#pragma unroll
    for (int m = 0; m < Tile::kTilesPerWarp; ++m) {
      if (first_output(m) >= block_.outputs) break;
      const T* upper_filter = filter(first_output(m) + lane() / 4) + start;
      const T* lower_filter = filter(first_output(m) + lane() / 4 + 8) + start;
#pragma unroll 1
      for (int k = 0; k < depth; k += kSliceDepth<T>) {
        const uint4 upper = load_weights(upper_filter, k + own, depth);
        const uint4 lower = load_weights(lower_filter, k + own, depth);
        const uint32_t* words = columns + (k + own) / kWordDepth<T> * Tile::kPitch;
        const auto word = [&](int row, int n) { return words[row * Tile::kPitch + 8 * n]; };
#pragma unroll
        for (int n = 0; n < Tile::kPixelsPerWarp / 8; ++n) {
          multiply_add<T, true>(sums_[m][n], {upper.x, lower.x, upper.y, lower.y},
                                {word(0, n), word(1, n)});
          multiply_add<T, true>(sums_[m][n], {upper.z, lower.z, upper.w, lower.w},
                                {word(2, n), word(3, n)});
        }
      }
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int m = 0; m < Tile::kTilesPerWarp; ++m) {
      block_.store(sums_[m], first_output(m), first_pixel());
    }
  }

 private:
  __device__ static int first_pixel() {
    return threadIdx.x / kWarp / Tile::kWarpRows * Tile::kPixelsPerWarp;
  }
  __device__ static int first_output(int m) {
    return (m * Tile::kWarpRows + threadIdx.x / kWarp % Tile::kWarpRows) * kTileOutputs;
  }

  // Past the last output channel, the last filter repeats.
  __device__ const T* filter(int output) const {
    return filters_ + ::min(output, block_.outputs - 1) * filter_size_;
  }

  const Block<T, Tile>& block_;
  int filter_size_;
  const T* filters_;
  float sums_[Tile::kTilesPerWarp][Tile::kPixelsPerWarp / 8][4] = {};
};

template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocksPerSm)
    multiply_unpacked(const __grid_constant__ Problem<T> p,
                      const __grid_constant__ UnpackedPlan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  __shared__ OutputPixel out_pixels[Tile::kPixels];
  const Block<T, Tile> block(p, plan.output_blocks, plan.groups, out_pixels);
  const OutputPixel out_pixel = out_pixels[threadIdx.x % Tile::kPixels];
  UnpackedSums<T, Tile> sums(p, block);
  const int group_channels = p.group_channels();
  const int begin = blockIdx.y * plan.split_channels;
  const int end = ::min(begin + plan.split_channels, group_channels);
  pdl_wait();
  for (int done = begin; done < end; done += plan.chunk_channels) {
    const int channels = ::min(plan.chunk_channels, end - done);
    sample_chunk<Tile>(p, plan, out_pixel, block.group * group_channels + done, channels,
                       reinterpret_cast<T*>(swizzled_memory));
    __syncthreads();
    sums.add(reinterpret_cast<uint32_t*>(swizzled_memory), done * plan.taps, channels * plan.taps);
    __syncthreads();
  }
  sums.store();
  block.finish();
#endif
}

}  // namespace opgraft::deform
