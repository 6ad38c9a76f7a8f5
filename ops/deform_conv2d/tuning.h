// The tuning table of deform_conv2d: its thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the op as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstddef>

namespace opgraft::deform {

// The work of one CUDA block: output channels by output pixels. Defined in tile.cuh.
template <int Outputs, int Pixels, int MultiplierWarps, int SamplerWarps, int BlocksPerSm>
struct Tile;

// The same for channels that do not fill packs. Defined in unpacked.cuh.
template <int Outputs, int Pixels, int WarpColumns, int BlocksPerSm>
struct UnpackedTile;

// The same for layers with few output channels. Defined in register_gemm.cuh.
template <int Outputs, int BlocksPerSm>
struct RegisterTile;

// The same for layers with more weights than columns. Defined in explicit_tile.cuh.
template <int Outputs, int Pixels, int WarpRows, int WarpColumns, int Stages>
struct ExplicitTile;

// For both devices.
struct CommonTuning {
  // Output pixels are numbered in blocks of this shape, so that a tile covers a compact patch of
  // the image. Taller blocks reuse more input rows, and wider ones make longer contiguous stores.
  static constexpr int kPixelBlockRows = 8;
  static constexpr int kPixelBlockColumns = 16;

  // The output channels for which the generic kernel reuses each sample. Each takes registers.
  static constexpr int kGenericOutputs = 16;
};

// For sm_90. The op has been timed only on an H100 and an H200.
struct Sm90Tuning {
  // ---- The tiles. Each call takes the one with the lowest estimated time ----

  // The numbers are output channels, output pixels, multiplier warps, sampler warps, and blocks per
  // SM. Larger tiles sample each pixel for more outputs and reuse each weight for more pixels.
  // Smaller ones give a small layer enough blocks to fill the GPU. 3xTF32 needs registers for the
  // split operands, which leaves room for only half as many accumulators.
  using SmallTile = Tile<64, 16, 2, 4, 3>;
  using NarrowTile = Tile<64, 64, 4, 4, 2>;
  using MediumTile = Tile<128, 64, 4, 4, 2>;
  using MediumTile3xTf32 = Tile<128, 32, 4, 4, 2>;
  using WideTile = Tile<256, 96, 8, 4, 1>;
  using WideTile3xTf32 = Tile<256, 48, 8, 4, 1>;

  // Replaces NarrowTile for 16-bit types once a step covers kManyOffsetGroups. Each offset group
  // has its own bilinear taps to compute, so more sampler warps pay off. Calls with guidance always
  // take one of these two tiles, which fit BasicVSR++'s 64 outputs.
  using NarrowTileManyGroups = Tile<64, 64, 4, 8, 2>;
  static constexpr int kManyOffsetGroups = 4;

  // Replaces WideTile for 16-bit types in code for sm_90a, and multiplies with wgmma. Sampling is
  // bound by latency, so it gains from eight warps. They fit beside this many accumulators only
  // because setmaxnreg moves registers from the sampler warps to the multiplier warps.
  using WideTileWgmma = Tile<256, 96, 8, 8, 1>;
  static constexpr int kWgmmaMultiplierRegisters = 160;
  static constexpr int kWgmmaSamplerRegisters = 96;

  // Replaces WideTile3xTf32 in the same way. Its multipliers also hold one step's partial sums.
  // With 160 and 256 outputs, it took 0.55 times as long (H200).
  using WideTileWgmma3xTf32 = Tile<256, 64, 8, 8, 1>;
  static constexpr int kWgmma3xTf32MultiplierRegisters = 176;
  static constexpr int kWgmma3xTf32SamplerRegisters = 80;

  // The same for groups whose outputs fill more than half of one tile. With 96 and 128 outputs, it
  // took 0.63 to 0.72 times as long as the other tiles. With 64 or 256 it was slower (H200).
  using MediumTileWgmma3xTf32 = Tile<128, 64, 4, 4, 2>;

  // ---- The estimated time of one step of a block, in approximate nanoseconds ----

  // These values were fitted together, to the times of all tiles and splits on 111 cases, most of
  // them drawn by the sweep. The choice that they lead to takes 1.02 times as long as the best one,
  // as a geometric mean. A fit to half of the cases gave 1.05 on the other half.

  // A fixed part, and the sampling of each output pixel.
  static constexpr int kStepFixedNs = 150;
  static constexpr int kSampleNsPerPixel = 6;

  // The multiplication: how many of the tile's outputs times pixels finish per nanosecond. The wide
  // tile has no second block on its SM to overlap with.
  static constexpr int kProductsPerNs = 56;
  static constexpr int kWideTileProductsPerNs = 44;
  static constexpr int k3xTf32ProductsPerNs = 8;
  static constexpr int kWgmma3xTf32ProductsPerNs = 20;

  // A step takes at least this long even on an idle SM, since it waits for loads from the L2 cache.
  static constexpr int kStepLatencyNs = 1200;

  // A block fills its pipeline before its first step, which takes as long as this many steps.
  static constexpr int kPrologueSteps = 2;

  // Split-K. Adding up a cluster's partial sums: its two barriers, and the rate of one block.
  static constexpr int kReductionFixedNs = 2500;
  static constexpr int kReducedSumsPerNs = 5;

  // A cluster must lie within one group of SMs, so those of more than two blocks leave some idle.
  static constexpr int kClusteredSmPercent = 90;

  // ---- Within a block ----

  // The 32-byte tiles of input channels in one step. Four make a cache line of each pixel. The
  // 128-byte swizzle of the shared memory depends on this value.
  static constexpr int kStepTiles = 4;

  // A sampler warp with at most this many output pixels prefetches the offsets of all offset groups
  // of a step. With more pixels, it has the registers for only one load per lane.
  static constexpr int kMaxPixelsToPrefetchAllOffsets = 16;

  // The unroll factor of the loop that writes a contiguous y. It trades code size for stores in
  // flight.
  static constexpr int kCopyOutUnroll = 4;

  // ---- multiply_in_registers ----

  // It takes groups of up to this many output channels. The second limit applies if a group and an
  // offset group fill a step of multiply_tiles, which then computes a pixel's bilinear taps once
  // instead of eight times. Over the other kernels, 16 channels to 16 took 0.24 to 0.37 times as
  // long, 48 to 48 took 0.84 times, and 64 to 64 took 1.0 to 1.2 times (H200).
  static constexpr int kMaxRegisterOutputs = 64;
  static constexpr int kMaxRegisterOutputsOfWideInputs = 32;

  // The warps in a block, and the output pixels of a lane, which share its loads of the weights.
  static constexpr int kRegisterWarps = 4;
  static constexpr int kRegisterPixelsPerLane = 2;

  // The numbers are output channels, and the blocks per SM that leave registers for their sums.
  using SmallestRegisterTile = RegisterTile<16, 6>;
  using SmallRegisterTile = RegisterTile<32, 5>;
  using MediumRegisterTile = RegisterTile<64, 4>;

  // The depth is split until the GPU is full, as long as a block keeps this many slices.
  static constexpr int kMinSlicesPerSplit = 3;

  // ---- The explicit GEMM. The figures are an H100's, and relative to multiply_tiles ----

  // It takes groups with at least this many weights. With 3x3 filters, 384 channels to 384 took 0.7
  // times as long, but 256 to 256 took 1.2 to 1.4 times.
  static constexpr int kMinExplicitWeights = 1 << 20;

  // In fp32, multiply_tiles has the faster products, and wins once it has enough blocks. Up to this
  // many output pixels the explicit GEMM took 0.5 to 0.9 times as long, and with 361 it took 1.3.
  // It ignores `allow_tf32`, since it was also faster than multiply_tiles with plain TF32.
  static constexpr int kMaxExplicit3xTf32Pixels = 256;

  // The numbers are output channels, output pixels, the warps along each, and stages. The stages
  // take more than half of an SM's shared memory. Otherwise the blocks, which start while
  // write_columns still runs, pair up on some SMs and leave others idle. The small tile is for
  // calls in which it would occupy at most half of the SMs.
  using SmallExplicitTile = ExplicitTile<64, 64, 4, 1, 8>;
  using LargeExplicitTile = ExplicitTile<128, 128, 8, 1, 6>;
  using ExplicitTile3xTf32 = ExplicitTile<64, 64, 2, 2, 8>;

  // Clusters of more than two such blocks are sure to run at once on this share of the SMs. On
  // 132 SMs, 18 clusters of six blocks (82%) needed a second wave.
  static constexpr int kExplicitClusteredSmPercent = 75;

  // With fewer steps, a block saves less time than adding up the partial sums takes.
  static constexpr int kMinExplicitStepsPerSplit = 12;

  // A block of write_columns. For a 3x3 filter, its threads all make the same number of passes.
  static constexpr int kColumnPixels = 16;
  static constexpr int kColumnWarps = 9;

  // ---- sample_chunk ----

  // The depth that a block samples between two barriers: 32 channels of a 3x3 filter in fp16. More
  // needs fewer barriers, but takes shared memory from the L1 cache.
  static constexpr int kChunkBytes = 576;

  // The channels for which a thread reuses its bilinear taps. Each takes registers for four loads.
  static constexpr int kRunChannels = 4;

  // ---- multiply_unpacked ----

  // It also takes groups with fewer channels than this, which would leave most of a step empty.
  // With 16 channels it took 0.6 to 1.0 times as long as multiply_tiles, and with 24 mostly longer.
  static constexpr int kMinPackedChannels = 17;

  static constexpr int kUnpackedWarps = 8;

  // The numbers are output channels, output pixels, warps along the pixels, and blocks per SM. The
  // small tile is for calls whose wide tiles would not fill the GPU.
  using UnpackedSmallTile = UnpackedTile<128, 16, 1, 4>;
  using UnpackedNarrowTile = UnpackedTile<64, 64, 2, 4>;
  using UnpackedWideTile = UnpackedTile<256, 64, 1, 2>;

  // The depth is split until each SM has about this many blocks.
  static constexpr int kUnpackedSplitBlocksPerSm = 3;

  // A group with fewer weights takes the generic kernel, since an mma would multiply mostly zeros.
  static constexpr int kMinUnpackedWeights = 32;

  // ---- convolve_small_groups. These values are estimated ----

  static constexpr int kSmallGroupThreads = 256;

  // The occupancy for __launch_bounds__, which leaves room for the sums.
  template <int Outputs>
  static constexpr int kSmallGroupBlocksPerSm = Outputs <= 16 ? 4 : 3;

  // The most channels in a group. With more, loading x takes most of the time in any kernel.
  static constexpr int kSmallGroupChannels = 4;

  // A thread goes through its taps one after another, so a call needs this many to hide latency.
  // The sum has no partial sums, so the number of taps also bounds its rounding error.
  static constexpr int kMinSmallGroupThreadsPerSm = 256;
  static constexpr int kMaxSmallGroupTaps = 49;

  // With a channels-last x, neighbouring threads take this many groups, which share cache lines.
  static constexpr int kAdjacentGroups = 8;

  // The weights of a block. More would take shared memory from the L1 cache.
  static constexpr size_t kMaxSmallGroupBytes = size_t{32} * 1024;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The size of the im2col panel, for each tap. A larger panel reuses each weight more often, as
  // long as it stays in the cache.
  static constexpr int kPanelPixels = 64;
  static constexpr int kPanelChannels = 64;

  // The rows of the panel (channels times taps) that are multiplied in one pass: all of them for a
  // 3x3 filter. More rows update the sums in memory less often, but take more of the cache.
  static constexpr int kRowsPerPass = 576;

  // The register tile of the GEMM microkernel: output channels, by vectors of pixels. Its sums take
  // 12 of AVX2's 16 registers, and 24 of AVX-512's 32. The rest hold the operands.
  static constexpr int kRegisterOutputs = 6;
  static constexpr int kRegisterVectors = 2;
  static constexpr int kAvx512RegisterVectors = 4;

  // The unroll factor of the microkernel's loop. It trades code size for fewer branches.
  static constexpr int kRowUnroll = 2;

  // Filters with more taps take the generic kernel, since each tap takes 16 KiB of the panel.
  static constexpr int kMaxTaps = 1024;

  // The output channels of one task. Each task samples its panel again, so large tasks do less work
  // in total. But with fewer than kFewPanels panels, they would leave threads idle.
  static constexpr int kOutputsPerTask = 512;
  static constexpr int kFewPanels = 4;
  static constexpr int kOutputsPerTaskIfFewPanels = 128;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::deform
