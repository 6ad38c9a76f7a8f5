// The tensor-core kernel for layers with few output channels, whose time goes into sampling. A lane
// samples one pack of channels at one output pixel, and that is already its share of an mma's
// operand. So the im2col columns exist only in registers, and the main loop has no barrier.
//
// The GEMM's depth runs over the packs of one tap after another, so a few channels leave no lane
// idle. A "slice" is four such packs, one for each of the lanes that share an output pixel.
#pragma once

#include <opgraft/mma.cuh>

#include "block.cuh"
#include "prepare.cuh"

namespace opgraft::deform {

template <int Outputs, int BlocksPerSm>
struct RegisterTile {
  static constexpr int kOutputs = Outputs;
  static constexpr int kWarps = CudaTuning::kRegisterWarps;
  static constexpr int kPixelsPerLane = CudaTuning::kRegisterPixelsPerLane;
  static constexpr int kPixels = kWarps * 8 * kPixelsPerLane;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  static constexpr bool kIsGuided = false;
};

struct RegisterPlan {
  Fragments fragments;
  int pixel_bytes;  // The size of a pixel of x, over all groups.
  int split_packs;  // The depth of one block, in whole slices.
  FastDivmod offset_packs;
  FastDivmod kernel_width;
  FastDivmod output_blocks;  // Per group.
  FastDivmod groups;
};

template <class T, class Tile>
class RegisterGemm {
 public:
  __device__ RegisterGemm(const Problem<T>& p, const RegisterPlan& plan,
                          const Block<T, Tile>& block, const OutputPixel* out_pixels)
      : p_(p), plan_(plan), block_(block) {
    for (int n = 0; n < kPixels; ++n)
      out_pixels_[n] = out_pixels[first_pixel() + 8 * n + lane() / 4];
  }

  // The offsets are loaded one slice ahead.
  __device__ void run() {
    const int begin = blockIdx.y * plan_.split_packs;
    const int end = ::min(begin + plan_.split_packs, plan_.fragments.depth_packs);
    Item item = load_item(begin);
    pdl_wait();
#pragma unroll 1
    for (int slice = begin; slice < end; slice += kSlicePacks) {
      const bool exists = slice + lane() % kSlicePacks < end;
      Sample samples[kPixels];
#pragma unroll
      for (int n = 0; n < kPixels; ++n) samples[n] = load_sample(item, n, exists);
      item = load_item(slice + kSlicePacks);
      uint4 columns[kPixels];
#pragma unroll
      for (int n = 0; n < kPixels; ++n) columns[n] = samples[n].blend();
      multiply(slice, exists, columns);
    }
#pragma unroll
    for (int m = 0; m < kTiles; ++m) block_.store(sums_[m], m * kTileOutputs, first_pixel());
  }

 private:
  static constexpr int kPixels = Tile::kPixelsPerLane;
  static constexpr int kTiles = Tile::kOutputs / kTileOutputs;

  // This lane's place along the depth.
  struct Item {
    int tap;
    int pack;  // Within a pixel of x.
    int offset_group;
    RawOffsets offsets[kPixels];
  };

  struct Sample {
    uint4 inputs[4];
    float weights[4];

    __device__ uint4 blend() const {
      auto sums = widen<T>(inputs[0]) * weights[0];
#pragma unroll
      for (int i = 1; i < 4; ++i) sums.add(weights[i], widen<T>(inputs[i]));
      return narrow<T>(sums);
    }
  };

  __device__ static int first_pixel() { return threadIdx.x / kWarp * 8 * kPixels; }

  // Past the end of the depth, the last pack repeats.
  __device__ Item load_item(int slice) const {
    const Fragments& all = plan_.fragments;
    Item item;
    item.tap = ::min(slice + lane() % kSlicePacks, all.depth_packs - 1);
    item.pack = all.tap_packs.divmod(item.tap) + block_.group * all.tap_packs;
    item.offset_group = plan_.offset_packs.divide(item.pack);
#pragma unroll
    for (int n = 0; n < kPixels; ++n) {
      item.offsets[n] = p_.raw_offsets(out_pixels_[n], item.offset_group, item.tap);
    }
    return item;
  }

  __device__ Sample load_sample(const Item& item, int n, bool exists) const {
    int row = item.tap;
    const int column = plan_.kernel_width.divmod(row);
    const BilinearTaps taps = p_.template sample<Tile::kIsGuided>(out_pixels_[n], item.offset_group,
                                                                  row, column, item.offsets[n]);
    const uint4* x = advance(reinterpret_cast<const uint4*>(p_.x), item.pack);
    Sample sample;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4* from = advance_bytes(x, taps.pixels[i], plan_.pixel_bytes);
      sample.inputs[i] = exists && taps.pixels[i] >= 0 ? __ldca(from) : uint4{};
      sample.weights[i] = taps.weights[i];
    }
    return sample;
  }

  __device__ void multiply(int slice, bool exists, const uint4 (&columns)[kPixels]) {
    const Fragments& all = plan_.fragments;
    const int width = ::min(all.depth_packs - slice, kSlicePacks);
    const int first_tile = block_.group * all.output_tiles + block_.within_group / kTileOutputs;
    const uint4* weights =
        advance(all.data, (first_tile * all.depth_packs + slice) * kTileOutputs +
                              lane() / kSlicePacks * width + lane() % kSlicePacks);
#pragma unroll
    for (int m = 0; m < kTiles; ++m, weights = advance(weights, all.depth_packs * kTileOutputs)) {
      const bool has_weights = exists && m * kTileOutputs < block_.outputs;
      const uint4 low = has_weights ? __ldca(weights) : uint4{};
      const uint4 high = has_weights ? __ldca(weights + 8 * width) : uint4{};
#pragma unroll
      for (int n = 0; n < kPixels; ++n) {
        multiply_add<T, true>(sums_[m][n], low, {columns[n].x, columns[n].y});
        multiply_add<T, true>(sums_[m][n], high, {columns[n].z, columns[n].w});
      }
    }
  }

  const Problem<T>& p_;
  const RegisterPlan& plan_;
  const Block<T, Tile>& block_;
  OutputPixel out_pixels_[kPixels];
  float sums_[kTiles][kPixels][4] = {};
};

// `p.x` must be channels-last.
template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, Tile::kBlocksPerSm)
    multiply_in_registers(const __grid_constant__ Problem<T> p,
                          const __grid_constant__ RegisterPlan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  __shared__ OutputPixel out_pixels[Tile::kPixels];
  const Block<T, Tile> block(p, plan.output_blocks, plan.groups, out_pixels);
  RegisterGemm<T, Tile>(p, plan, block, out_pixels).run();
  block.finish();
#endif
}

}  // namespace opgraft::deform
