// How a block of the tensor-core kernel divides its work.
//
// One step of the main loop covers one filter tap and 128 bytes of input channels. The warps are
// specialised: producers (Sampler) write a step's im2col columns to shared memory, while consumers
// (Multiplier) multiply those of the previous step.
#pragma once

#include <opgraft/mma.cuh>

#include "block.cuh"
#include "prepare.cuh"
#include "tf32.cuh"

namespace opgraft::deform {

inline constexpr int kStepPacks = 2 * kStepTiles;
static_assert(kStepPacks * sizeof(uint4) == 128, "the swizzle is for rows of 128 bytes");

// Each multiplier warp computes 32 output channels. tuning.h lists the shapes in use.
template <int Outputs, int Pixels, int MultiplierWarps, int SamplerWarps, int BlocksPerSm>
struct Tile {
  static constexpr int kOutputs = Outputs;
  static constexpr int kPixels = Pixels;
  static constexpr int kMultiplierWarps = MultiplierWarps;
  static constexpr int kWarps = MultiplierWarps + SamplerWarps;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  static constexpr int kPixelsPerMultiplier = Pixels / (MultiplierWarps / (Outputs / 32));
  static constexpr int kPixelsPerSampler = Pixels / SamplerWarps;
  static constexpr bool kUsesWgmma = false;
  static constexpr bool kHasResiduals = false;
  static constexpr bool kIsGuided = false;

  // A multiplier's outputs are two runs of 16. These are the distances from its first run to its
  // second, and to the first run of the next warp.
  static constexpr int kToSecondRun = kTileOutputs;
  static constexpr int kToNextWarp = 2 * kTileOutputs;

  // Double-buffered. The packs of an output pixel are XOR-swizzled, so that stores and ldmatrix are
  // free of bank conflicts.
  using Columns = uint4[2][Pixels][kStepPacks];
};

// The tile that multiplies with wgmma.
struct WarpgroupTile : CudaTuning::WideTileWgmma {
  static_assert(kPixels == warpgroup::kPixels, "the wgmma instruction has a fixed width");
  static constexpr bool kUsesWgmma = true;
  static constexpr int kMultiplierRegisters = CudaTuning::kWgmmaMultiplierRegisters;
  static constexpr int kSamplerRegisters = CudaTuning::kWgmmaSamplerRegisters;
};

// The same for 3xTF32. wgmma reads the columns straight from shared memory, so the samplers split
// them: all pixels rounded to TF32 come first, and then their residuals.
template <class Shape>
struct WarpgroupTile3xTf32 : Shape {
  static_assert(Shape::kPixelsPerMultiplier == warpgroup::kTf32Pixels, "wgmma has a fixed width");
  static constexpr bool kUsesWgmma = true;
  static constexpr bool kHasResiduals = true;
  static constexpr int kMultiplierRegisters = CudaTuning::kWgmma3xTf32MultiplierRegisters;
  static constexpr int kSamplerRegisters = CudaTuning::kWgmma3xTf32SamplerRegisters;
  using Columns = uint4[2][2 * Shape::kPixels][kStepPacks];

  // Here the warps' first runs make up the first half of the tile, and their second runs the rest.
  // So a warpgroup can skip its second runs if they lie past the layer's last output channel. With
  // 160 outputs, that took 0.87 times as long (H100).
  static constexpr int kToSecondRun = Shape::kOutputs / 2;
  static constexpr int kToNextWarp = kTileOutputs;
};

// A tile whose samplers apply the offsets' Guidance. The others have no registers to spare for it.
template <class Tile>
struct Guided : Tile {
  static constexpr bool kIsGuided = true;
};

// The constants of a launch that the host precomputes.
struct Plan {
  Fragments fragments;
  int packs;        // The packs of input channels in a group.
  int pixel_bytes;  // The size of a pixel of x, over all groups.
  int step_groups;  // The most offset groups that one step covers.
  int steps;
  int whole_steps;  // The steps that have all kStepTiles tiles.
  int split_steps;  // The steps of one block.
  FastDivmod offset_packs;
  FastDivmod taps;
  FastDivmod kernel_width;
  FastDivmod output_blocks;  // Per group.
  FastDivmod groups;

  __device__ int first_step() const { return blockIdx.y * split_steps; }
  __device__ int end_step() const { return ::min(first_step() + split_steps, steps); }
};

struct Step {
  int tap;
  int first_pack;  // Within the group.

  __device__ Step(const Plan& plan, int index)
      : tap(plan.taps.divmod(index)), first_pack(index * kStepPacks) {}
};

// A block-wide barrier. Producers and consumers reach it from different loops, which __syncthreads
// does not allow.
__device__ inline void block_barrier() { __barrier_sync(0); }

}  // namespace opgraft::deform
