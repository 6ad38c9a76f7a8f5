// The products of the explicit GEMM. `add` multiplies one stage, `complete` follows the last one,
// and `store` hands the sums to the block's epilogue.
#pragma once

#include "block.cuh"
#include "explicit_tile.cuh"
#include "tf32.cuh"

namespace opgraft::deform {

// A warp's accumulators for fp32, which multiplies in 3xTF32 with mma.sync.
template <class Tile>
class Tf32Sums {
 public:
  // The stages that the tensor cores may still be reading when `add` returns.
  static constexpr int kBusyStages = 0;

  // The tensor cores round sums towards 0. So they add up the large terms for only one step, and
  // the long accumulation uses ordinary fp32 additions.
  __device__ void add(const uint4* stage) {
    Sums large = {};
#pragma unroll
    for (int pack = 0; pack < kLinePacks; pack += 2) {
      // ldmatrix loads two packs of 16 lines: one operand of weights, or two of columns.
      const auto load = [&](int first_line) {
        const int own = swizzled(lane() % 16, pack + lane() / 16);
        return Tf32Pack(load_matrices(stage + first_line * kLinePacks + own));
      };
      Tf32Pack weights[kOutputTiles];
      Tf32Pack columns[kPixelTiles / 2];
#pragma unroll
      for (int m = 0; m < kOutputTiles; ++m) weights[m] = load(first_output() + m * kTileOutputs);
#pragma unroll
      for (int n = 0; n < kPixelTiles / 2; ++n) {
        columns[n] = load(Tile::kOutputs + first_pixel() + 16 * n);
      }
      // Each pass makes independent products, so that none waits for the one before it.
      const auto multiply = [&](Sums& sums, uint4 Tf32Pack::* a, uint4 Tf32Pack::* b) {
#pragma unroll
        for (int i = 0; i < kOutputTiles * kPixelTiles; ++i) {
          const int m = i / kPixelTiles;
          const int n = i % kPixelTiles;
          const uint4 pair = columns[n / 2].*b;
          mma<float>(sums[m][n], weights[m].*a,
                     n % 2 == 0 ? uint2{pair.x, pair.z} : uint2{pair.y, pair.w});
        }
      };
      multiply(small_, &Tf32Pack::residuals, &Tf32Pack::heads);
      multiply(large, &Tf32Pack::heads, &Tf32Pack::heads);
      multiply(small_, &Tf32Pack::heads, &Tf32Pack::residuals);
    }
    add_to_totals(large);
  }

  __device__ void complete() { add_to_totals(small_); }

  __device__ void store(const Block<float, Tile>& block) const {
#pragma unroll
    for (int m = 0; m < kOutputTiles; ++m) {
      block.store(totals_[m], first_output() + m * kTileOutputs, first_pixel());
    }
  }

 private:
  static constexpr int kOutputTiles = Tile::kOutputsPerWarp / kTileOutputs;
  static constexpr int kPixelTiles = Tile::kPixelsPerWarp / 8;
  using Sums = float[kOutputTiles][kPixelTiles][4];

  __device__ static int first_output() {
    return threadIdx.x / kWarp % Tile::kWarpRows * Tile::kOutputsPerWarp;
  }
  __device__ static int first_pixel() {
    return threadIdx.x / kWarp / Tile::kWarpRows * Tile::kPixelsPerWarp;
  }

  __device__ void add_to_totals(const Sums& terms) {
#pragma unroll
    for (int m = 0; m < kOutputTiles; ++m) {
#pragma unroll
      for (int i = 0; i < 4 * kPixelTiles; ++i) totals_[m][i / 4][i % 4] += terms[m][i / 4][i % 4];
    }
  }

  Sums totals_ = {};
  Sums small_ = {};  // The products with a residual.
};

// The same for 16-bit types, which multiply with wgmma.
template <class T, class Tile>
class WarpgroupSums {
 public:
  static_assert(Tile::kOutputsPerWarp == kTileOutputs && Tile::kPixelsPerWarp == Tile::kPixels);
  static constexpr int kBusyStages = 1;

  __device__ void add(const uint4* stage) {
    const int first_filter =
        threadIdx.x / kWarp / warpgroup::kWarps * warpgroup::kWarps * kTileOutputs;
    const uint64_t filters = warpgroup::make_descriptor(stage + first_filter * kLinePacks);
    const uint64_t columns = warpgroup::make_descriptor(stage + Tile::kOutputs * kLinePacks);
    warpgroup::fence();
#pragma unroll
    for (int pack = 0; pack < kLinePacks; pack += 2) {
      opgraft::warpgroup::multiply_add<T>(sums_, filters + pack, columns + pack);
    }
    warpgroup::commit_group();
    warpgroup::wait_group<kBusyStages>();
  }

  __device__ void complete() {
    warpgroup::wait_group<0>();
    warpgroup::fence_accumulators(sums_);
  }

  __device__ void store(const Block<T, Tile>& block) const {
    block.store(sums_, threadIdx.x / kWarp * kTileOutputs, 0);
  }

 private:
  float sums_[Tile::kPixels / 8][4] = {};
};

}  // namespace opgraft::deform
