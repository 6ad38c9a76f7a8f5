// A consumer warp, which multiplies the weights by the sampled columns. It loads its weights from
// global memory straight into registers, one step ahead.
#pragma once

#include <opgraft/mma.cuh>

#include "tile.cuh"

namespace opgraft::deform {

template <class T, class Tile, bool k3xTf32>
class Multiplier {
 public:
  static constexpr int kPixels = Tile::kPixelsPerMultiplier;

  // `first_output` is relative to the group.
  __device__ Multiplier(const Plan& plan, int group, int first_output) : plan_(plan) {
    const Fragments& all = plan.fragments;
    const int tile = ::min(first_output / kTileOutputs, all.output_tiles - 1);
    const int per_tile = plan.taps * all.channel_tiles * kWarp;
    const int whole_steps = ::min(plan.first_step(), plan.whole_steps);
    const int skipped_tiles = whole_steps * kStepTiles +
                              (plan.first_step() - whole_steps) * (all.channel_tiles % kStepTiles);
    next_ = (group * all.output_tiles + tile) * per_tile + skipped_tiles * kWarp;
    constexpr int kTilesToSecond = Tile::kToSecondRun / kTileOutputs;
    to_second_ = tile + kTilesToSecond < all.output_tiles ? kTilesToSecond * per_tile : 0;
    const int warpgroup_tile = first_output / kTileOutputs / warpgroup::kWarps * warpgroup::kWarps;
    warpgroup_has_second_ = warpgroup_tile + kTilesToSecond < all.output_tiles;
  }

  __device__ void run(const typename Tile::Columns& columns, int first_pixel) {
    pdl_wait();
    for (int half = 0; half < 2; ++half) load_weights(plan_.first_step(), half);
    for (int index = plan_.first_step(); index < plan_.end_step(); ++index) {
      block_barrier();
      if constexpr (Tile::kHasResiduals) {
        step_with_tf32_wgmma(columns[index & 1][0], index);
      } else if constexpr (Tile::kUsesWgmma) {
        step_with_wgmma(columns[index & 1][0], index);
      } else {
        step_with_mma(columns[index & 1][first_pixel + lane() % 8], index);
      }
    }
  }

  __device__ void store(const Block<T, Tile>& block, int first_output, int first_pixel) const {
#pragma unroll
    for (int m = 0; m < 2; ++m)
      block.store(sums_[m], first_output + m * Tile::kToSecondRun, first_pixel);
  }

 private:
  __device__ void step_with_mma(const uint4* column, int index) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      multiply(column + ((4 * half + lane() / 8) ^ (lane() % 8)), half);
      __syncwarp();  // The two __syncwarp calls keep the compiler from moving the loads.
      load_weights(index + 1, half);
      __syncwarp();
    }
  }

  __device__ void step_with_wgmma(const uint4* columns, int index) {
    const uint64_t first_pack = warpgroup::make_descriptor(columns);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      warpgroup::fence();
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        const int pack = 4 * half + 2 * k;
#pragma unroll
        for (int m = 0; m < 2; ++m)
          warpgroup::multiply_add<T>(sums_[m], weights_[half][m][k], first_pack + pack);
      }
      warpgroup::commit_group();
    }
    warpgroup::wait_group<1>();
    load_weights(index + 1, 0);
    warpgroup::wait_group<0>();
    load_weights(index + 1, 1);
    for (auto& sums : sums_) warpgroup::fence_accumulators(sums);
  }

  // The tensor cores round sums towards 0. So they add up only one step, its small terms first, and
  // the long accumulation uses ordinary fp32 additions.
  __device__ void step_with_tf32_wgmma(const uint4* columns, int index) {
    const uint64_t heads = warpgroup::make_descriptor(columns);
    const uint64_t residuals = heads + kPixels * kStepPacks;
#pragma unroll
    for (int m = 0; m < 2; ++m) {
      if (m == 1 && !warpgroup_has_second_) break;
      Tf32Pack weights[kStepTiles];
#pragma unroll
      for (int k = 0; k < kStepTiles; ++k) {
        weights[k] = Tf32Pack(weights_[k / 2][m][k % 2]);
        warpgroup::fence_operand(weights[k].heads);
        warpgroup::fence_operand(weights[k].residuals);
      }
      warpgroup::fence();
      warpgroup::multiply_add_tf32<false>(part_, weights[0].residuals, heads);
#pragma unroll
      for (int k = 1; k < kStepTiles; ++k)
        warpgroup::multiply_add_tf32(part_, weights[k].residuals, heads + 2 * k);
#pragma unroll
      for (int k = 0; k < kStepTiles; ++k)
        warpgroup::multiply_add_tf32(part_, weights[k].heads, residuals + 2 * k);
#pragma unroll
      for (int k = 0; k < kStepTiles; ++k)
        warpgroup::multiply_add_tf32(part_, weights[k].heads, heads + 2 * k);
      warpgroup::commit_group();
      warpgroup::wait_group<0>();
      warpgroup::fence_accumulators(part_);
#pragma unroll
      for (int k = 0; k < kStepTiles; ++k) load_fragment(index + 1, m, k);
#pragma unroll
      for (int i = 0; i < kPixels / 2; ++i) sums_[m][i / 4][i % 4] += part_[i / 4][i % 4];
    }
    leave_step(index + 1);
  }

  __device__ int tiles_in(int step) const {
    return ::min(step, plan_.steps - 1) < plan_.whole_steps
               ? kStepTiles
               : plan_.fragments.channel_tiles % kStepTiles;
  }

  // If a step has fewer than kStepTiles tiles, its last tile is loaded again in their place. The
  // matching columns are zero.
  __device__ void load_fragment(int step, int m, int tile) {
    const int first = next_ + m * to_second_ + ::min(tile, tiles_in(step) - 1) * kWarp;
    weights_[tile / 2][m][tile % 2] = load(plan_.fragments.data + (first + lane()));
  }

  __device__ void leave_step(int step) {
    if (step + 1 < plan_.steps) next_ += tiles_in(step) * kWarp;
  }

  __device__ void load_weights(int step, int half) {
#pragma unroll
    for (int m = 0; m < 2; ++m) {
#pragma unroll
      for (int k = 0; k < 2; ++k) load_fragment(step, m, 2 * half + k);
    }
    if (half == 1) leave_step(step);
  }

  // Weights that only one warp reads bypass the L1 cache, where they would evict input pixels.
  __device__ static uint4 load(const uint4* from) {
    return kPixels == Tile::kPixels ? __ldcg(from) : __ldca(from);
  }

  __device__ void multiply(const uint4* row, int half) {
#pragma unroll
    for (int n = 0; n < kPixels / 8; ++n) {
      const uint4 b = load_matrices(row + 8 * n * kStepPacks);
#pragma unroll
      for (int m = 0; m < 2; ++m)
        multiply_add<T, k3xTf32>(sums_[m][n], weights_[half][m][0], {b.x, b.y});
#pragma unroll
      for (int m = 0; m < 2; ++m)
        multiply_add<T, k3xTf32>(sums_[m][n], weights_[half][m][1], {b.z, b.w});
    }
  }

  const Plan& plan_;
  int next_;       // The next step's first fragment for the warp's first 16 output channels.
  int to_second_;  // The offset from there to the fragment for its second 16.
  bool warpgroup_has_second_;  // For step_with_tf32_wgmma, where four warps multiply together.
  uint4 weights_[2][2][2];
  float sums_[2][kPixels / 8][4] = {};
  float part_[kPixels / 8][4] = {};  // For step_with_tf32_wgmma.
};

}  // namespace opgraft::deform
