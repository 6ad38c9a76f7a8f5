// How a block of the tensor-core kernel divides its work.
//
// A step is one tap of 128 bytes of channels. Some warps sample the columns of a step into shared
// memory, while the others multiply those of the step before.
#pragma once

#include "prepare.cuh"
#include "wgmma.cuh"

namespace opgraft::deform {

inline constexpr int kStepPacks = 2 * kStepTiles;

// A warp that multiplies has 32 outputs.
template <int Outputs, int Sites, int Multipliers, int Samplers, int Resident>
struct Tile {
  static constexpr int kOutputs = Outputs;
  static constexpr int kSites = Sites;
  static constexpr int kMultipliers = Multipliers;
  static constexpr int kWarps = Multipliers + Samplers;
  static constexpr int kResident = Resident;  // Blocks on a multiprocessor.
  static constexpr int kMultipliedSites = Sites / (Multipliers / (Outputs / 32));
  static constexpr int kSampledSites = Sites / Samplers;
  static constexpr bool kByWarpgroups = false;

  // For two steps. A site's packs are permuted, so that stores and matrix loads spread over banks.
  using Columns = uint4[2][Sites][kStepPacks];
};

// Sampling is bound by latency, so it gains from more warps. They fit beside so many sums only
// where warps can hand each other registers.
struct WarpgroupTile : Tile<256, warpgroup::kSites, 8, 8, 1> {
  static constexpr bool kByWarpgroups = true;
  static constexpr int kMultiplierRegisters = 160;
  static constexpr int kSamplerRegisters = 96;
};

struct Plan {
  Fragments fragments;
  int packs;        // Of a group's channels.
  int pixel_bytes;  // Of all channels.
  int slots;        // The most offset groups that a step meets.
  int steps;
  int whole_steps;
  FastDivmod offset_packs;
  FastDivmod taps;
  FastDivmod kernel_width;
  FastDivmod output_blocks;  // Of a group.
  FastDivmod groups;
};

struct Step {
  int tap;
  int first_pack;  // Within the group.

  __device__ Step(const Plan& plan, int index)
      : tap(plan.taps.divmod(index)), first_pack(index * kStepPacks) {}
};

// The two kinds of warp meet from different loops, which __syncthreads does not allow.
__device__ inline void meet() { __barrier_sync(0); }

__device__ inline int lane() { return threadIdx.x % kWarp; }

}  // namespace opgraft::deform
