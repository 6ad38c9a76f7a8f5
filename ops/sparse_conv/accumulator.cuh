// The implicit GEMM's products, with mma.sync or with wgmma. Both give the sums the same layout.
#pragma once

#include <opgraft/mma.cuh>

#include "tile.cuh"

namespace opgraft::sparse {

// A warp's share of the sums. The depth warps share the packs of each step.
template <class T, class Tile, int kFragments>
class Accumulator {
 public:
  // Starts the products of a stage. They may read it until `finish_products` returns.
  __device__ void start_products(unsigned stage) {
    if constexpr (Tile::kUsesWgmma) {
      start_wgmma(stage);
    } else {
      add_by_mma(stage);
    }
  }

  __device__ void finish_products() {
    if constexpr (Tile::kUsesWgmma) {
      warpgroup::wait_group<0>();
      warpgroup::fence_accumulators(sums_[0]);
    }
  }

  // Leaves the block's sums in shared memory, as [rows, kSumsPitch].
  __device__ void write_sums(float* sums) const {
    float* own =
        sums + (first_row() + lane() / 4) * Tile::kSumsPitch + first_column() + lane() % 4 * 2;
#pragma unroll
    for (int turn = 0; turn < Tile::kDepthWarps; ++turn) {
      if (turn == depth_warp()) {
#pragma unroll
        for (int row = 0; row < 2 * kFragments; ++row) {
#pragma unroll
          for (int n = 0; n < kColumnGroups; ++n) {
            auto& pair = *reinterpret_cast<float2*>(own + 8 * (row * Tile::kSumsPitch + n));
            const float* two = sums_[row / 2][n] + row % 2 * 2;
            pair = turn == 0 ? float2{two[0], two[1]} : float2{pair.x + two[0], pair.y + two[1]};
          }
        }
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kColumnGroups = Tile::kWarpColumns / 8;
  static constexpr int kSlices = kStepPacks / 2 / Tile::kDepthWarps;

  __device__ static int lane() { return int(threadIdx.x % kWarp); }
  __device__ static int warp() { return int(threadIdx.x / kWarp); }
  __device__ static int first_column() { return warp() % Tile::kColumnWarps * Tile::kWarpColumns; }
  __device__ static int first_row() {
    return warp() / Tile::kColumnWarps % Tile::kRowWarps * kFragments * kFragmentRows;
  }
  __device__ static int depth_warp() {
    return warp() / (Tile::kColumnWarps * Tile::kRowWarps) % Tile::kDepthWarps;
  }
  __device__ static int first_pack() { return 2 * kSlices * depth_warp(); }

  __device__ void start_wgmma(unsigned stage) {
    const uint64_t features = warpgroup::make_descriptor(stage + warpgroup_offset_);
    const uint64_t weights = warpgroup::make_descriptor(stage + Tile::kRows * kLineBytes);
    warpgroup::fence();
#pragma unroll
    for (int pack = 0; pack < kStepPacks; pack += 2) {
      warpgroup::multiply_add<T>(sums_[0], features + pack, weights + pack);
    }
    warpgroup::commit_group();
  }

  __device__ void add_by_mma(unsigned stage) {
    const auto load = [](unsigned address) {
      return load_matrices(static_cast<const uint4*>(__cvta_shared_to_generic(address)));
    };
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const unsigned flip = slice * 2 * kPackBytes;
      uint4 weights[kColumnGroups / 2];
#pragma unroll
      for (int n = 0; n < kColumnGroups / 2; ++n) {
        weights[n] = load(stage + (weights_offset_ ^ flip) + n * kFragmentRows * kLineBytes);
      }
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        const uint4 x = load(stage + (features_offset_ ^ flip) + m * kFragmentRows * kLineBytes);
#pragma unroll
        for (int n = 0; n < kColumnGroups / 2; ++n) {
          multiply_add<T, true>(sums_[m][2 * n], x, {weights[n].x, weights[n].y});
          multiply_add<T, true>(sums_[m][2 * n + 1], x, {weights[n].z, weights[n].w});
        }
      }
    }
  }

  // The first line of this warpgroup's rows.
  const unsigned warpgroup_offset_ =
      warp() / warpgroup::kWarps * warpgroup::kWarps * kFragmentRows * kLineBytes;
  // The rows that this lane gives ldmatrix, for the first fragment and slice.
  const unsigned features_offset_ =
      pinned(swizzled(first_row() + lane() % 16, first_pack() + lane() / 16));
  const unsigned weights_offset_ = pinned(swizzled(
      Tile::kRows + first_column() + lane() / 16 * 8 + lane() % 8, first_pack() + lane() / 8 % 2));
  float sums_[kFragments][kColumnGroups][4] = {};
};

}  // namespace opgraft::sparse
