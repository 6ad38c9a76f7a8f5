// The tensor-core kernel for channels that do not fill 16-byte packs, such as an RGB image or many
// small offset groups. It reads x element by element in either layout, and the weights as they are,
// so it needs no workspace. The GEMM's depth runs over channels and taps, in the weights' own
// order, so no channel is padded. A block samples a chunk of that depth, and then multiplies it.
#pragma once

#include <opgraft/mma.cuh>

#include "block.cuh"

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
  // The columns are 32-bit words of [depth, output pixel]. This pitch is free of bank conflicts.
  static constexpr int kPitch = Pixels + 2;
};

// A "run" is a few adjacent channels of one offset group, which a thread samples together.
inline constexpr int kMaxRun = CudaTuning::kUnpackedRunChannels;

struct UnpackedPlan {
  int run_channels;
  int chunk_channels;
  int split_channels;   // The channels of one block.
  bool has_dense_runs;  // Whether one aligned load fetches a run of a pixel.
  FastDivmod offset_channels;
  FastDivmod taps;
  FastDivmod kernel_width;
  FastDivmod output_blocks;  // Per group.
  FastDivmod groups;
};

// The elements along the depth in a 32-bit word, and in a "slice": one pack for each of the four
// lanes that share an output channel, which two mma instructions multiply.
template <class T>
inline constexpr int kWordDepth = 4 / sizeof(T);
template <class T>
inline constexpr int kSliceDepth = 4 * kPack<T>;

// Writes the im2col columns of `channels` channels from `first` on, padded with zeros to whole
// slices.
template <class Tile, class T>
__device__ void sample_chunk(const Problem<T>& p, const UnpackedPlan& plan,
                             const OutputPixel& out_pixel, int first, int channels, T* columns) {
  constexpr int kItemsPerPass = Tile::kWarps * kWarp / Tile::kPixels;
  const auto column = [&](unsigned depth) -> T& {
    const int word = depth / kWordDepth<T> * Tile::kPitch + threadIdx.x % Tile::kPixels;
    return columns[word * kWordDepth<T> + depth % kWordDepth<T>];
  };
  struct Item {
    int tap;
    int channel;  // Within the chunk.
    int offset_group;
    RawOffsets raw;
  };
  const auto load_item = [&](int index) {
    Item item{plan.taps.divmod(index), index * plan.run_channels};
    item.offset_group = plan.offset_channels.divide(first + item.channel);
    if (item.channel < channels) item.raw = p.raw_offsets(out_pixel, item.offset_group, item.tap);
    return item;
  };

  const int pixel_bytes = (p.x_channels_last ? p.channels : 1) * sizeof(T);
  const int channel_stride = p.x_channels_last ? 1 : p.pixels();
  // The pixels of BilinearTaps count through the batch, so one plane of each image is skipped.
  const int64_t skipped = p.x_channels_last ? 0 : int64_t{out_pixel.image} * (p.channels - 1);
  int index = threadIdx.x / Tile::kPixels;
  for (Item next = load_item(index); next.channel < channels;) {
    const Item item = next;
    next = load_item(index += kItemsPerPass);
    int row = item.tap;
    const int tap_column = plan.kernel_width.divmod(row);
    const BilinearTaps taps = p.sample(out_pixel, item.offset_group, row, tap_column, item.raw);
    const int count = ::min(plan.run_channels, channels - item.channel);
    const T* x = p.x + (skipped + first + item.channel) * channel_stride;
    Pack<T, kMaxRun> inputs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (taps.pixels[i] < 0) continue;
      const T* from = advance_bytes(x, taps.pixels[i], pixel_bytes);
      if (plan.has_dense_runs) {
        inputs[i] = *reinterpret_cast<const Pack<T, kMaxRun>*>(from);
        continue;
      }
#pragma unroll
      for (int c = 0; c < kMaxRun; ++c, from = advance(from, channel_stride)) {
        if (c < count) inputs[i].items[c] = *from;
      }
    }
#pragma unroll
    for (int c = 0; c < kMaxRun; ++c) {
      float value = 0;
      for (int i = 0; i < 4; ++i) value += taps.weights[i] * inputs[i].items[c];
      if (c < count) column((item.channel + c) * plan.taps + item.tap) = value;
    }
  }
  const int depth = channels * plan.taps;
  const int padded = round_up(depth, kSliceDepth<T>);
  for (int k = depth + threadIdx.x / Tile::kPixels; k < padded; k += kItemsPerPass) column(k) = T{};
}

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
