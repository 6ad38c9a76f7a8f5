// The general tensor-core kernel, from sm_80 on: an implicit GEMM of output rows by output
// channels, whose depth runs over taps and then input channels. A block gathers its rows'
// neighbours with cp.async into a ring of stages in shared memory, with zeros for missing ones, and
// multiplies with mma.sync, or with wgmma on Hopper.
//
// Each output has one writer and a fixed order of sums, so results are the same on every run.
#pragma once

#include "accumulator.cuh"
#include "epilogue.cuh"
#include "loader.cuh"

namespace opgraft::sparse {

// Computes a region's sums, and leaves them in shared memory. Each warp takes at least `kFragments`
// fragments, and more if the region needs them.
template <class T, class Tile, int kFragments>
__device__ void multiply(const Convolution<T>& p, FastDivmod row_packs, const Region& region) {
  if constexpr (kFragments < Tile::kMaxFragments) {
    if (region.rows > kFragments * Tile::kRowUnit) {
      return multiply<T, Tile, kFragments + 1>(p, row_packs, region);
    }
  }
  const unsigned first = pinned(unsigned(__cvta_generic_to_shared(tile_memory)));
  const unsigned last = first + (Tile::kStages - 1) * Tile::kStageBytes;
  Loader<T, Tile, kFragments> loader(p, row_packs, region);
#pragma unroll 1
  for (unsigned stage = first; stage != last; stage += Tile::kStageBytes) {
    loader.look_ahead();
    loader.start_copies(stage);
  }

  Accumulator<T, Tile, kFragments> accumulator;
  unsigned reading = first;
  unsigned writing = last;
#pragma unroll 1
  for (int steps = divide_up(p.taps * row_packs, Tile::kDepthBlocks * kStepPacks); steps > 0;
       --steps) {
    loader.look_ahead();
    wait_for_copies<Tile::kStages - 2>();
    if constexpr (Tile::kUsesWgmma) warpgroup::fence_async_proxy();
    __syncthreads();
    if constexpr (Tile::kStages == 2) loader.start_copies(writing);
    accumulator.start_products(reading);
    // With stages to spare, the tensor cores start first, and run while the copies are issued.
    if constexpr (Tile::kStages > 2) loader.start_copies(writing);
    accumulator.finish_products();
    writing = reading;
    reading = reading == last ? first : reading + Tile::kStageBytes;
  }
  wait_for_copies<0>();
  __syncthreads();
  accumulator.write_sums(tile_memory);
}

template <class Tile>
__device__ void cluster_barrier() {
  if constexpr (Tile::kDepthBlocks == 1) {
    __syncthreads();
  } else {
#if __CUDA_ARCH__ >= 900
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
#endif
  }
}

// Adds the sums that the blocks of the cluster have at this place of their shared memory.
template <class Tile, int N>
__device__ Values<N> cluster_total(const float* own) {
  const auto read = [](const void* from) {
    return bit_cast<Values<N>>(*static_cast<const Pack<float, N>*>(from));
  };
#if __CUDA_ARCH__ >= 900
  if constexpr (Tile::kDepthBlocks > 1) {
    Values<N> total = read(__cluster_map_shared_rank(own, 0));
    for (int rank = 1; rank < Tile::kDepthBlocks; ++rank) {
      total.add(1, read(__cluster_map_shared_rank(own, rank)));
    }
    return total;
  }
#endif
  return read(own);
}

// The epilogue. Each thread finishes a pack of output channels at a time, and the blocks of a
// cluster share the rows.
template <class T, class Tile>
__device__ void write_outputs(const Convolution<T>& p, const Region& region, bool has_whole_packs) {
  constexpr int kRowPacks = Tile::kColumns / kPack<T>;
  const int column = int(threadIdx.x) % kRowPacks * kPack<T>;
  const int channel = region.first_column + column;
  if (channel >= p.out_channels) return;
  constexpr int kPassRows = Tile::kThreads / kRowPacks;
  for (int i = Tile::depth_block() * kPassRows + int(threadIdx.x) / kRowPacks; i < region.rows;
       i += Tile::kDepthBlocks * kPassRows) {
    const auto sums = cluster_total<Tile, kPack<T>>(tile_memory + i * Tile::kSumsPitch + column);
    finish_channels(p, region.first_row + i, channel, sums, has_whole_packs);
  }
}

// Returns the rows of a region: as few as give all clusters the same number of regions.
template <class Tile>
__device__ int balanced_rows(int rows, int clusters) {
  const int waves = divide_up(rows, clusters * Tile::kMaxFragments * Tile::kRowUnit);
  return round_up(divide_up(rows, waves * clusters), Tile::kRegionUnit);
}

template <class T, class Tile>
__device__ void compute_regions(const Convolution<T>& p, FastDivmod row_packs,
                                bool has_whole_packs) {
  const int rows = p.count.rows();
  if (rows == 0) return;
  const int clusters = int(gridDim.x / Tile::kDepthBlocks);
  const int column_tiles = divide_up(p.out_channels, Tile::kColumns);
  const int region_rows = balanced_rows<Tile>(rows, ::max(clusters / column_tiles, 1));
  const int regions = divide_up(rows, region_rows) * column_tiles;

  for (int index = int(blockIdx.x / Tile::kDepthBlocks); index < regions; index += clusters) {
    const int first_row = index / column_tiles * region_rows;
    const Region region{first_row, ::min(region_rows, rows - first_row),
                        index % column_tiles * Tile::kColumns};
    // fp32 has the longest code, and gets only one loop.
    multiply<T, Tile, sizeof(T) == 2 ? Tile::kMinFragments : Tile::kMaxFragments>(p, row_packs,
                                                                                  region);
    if constexpr (Tile::kDepthBlocks > 1) cluster_barrier<Tile>();
    write_outputs<T, Tile>(p, region, has_whole_packs);
    cluster_barrier<Tile>();
  }
}

// The grid is persistent. On a target without wgmma, the kernel for such a tile is empty, and
// `warpgroup::is_compiled_in` tells that from its launch bound.
template <class T, class Tile>
__global__ void __launch_bounds__(warpgroup::launch_bound(Tile::kUsesWgmma, Tile::kThreads),
                                  Tile::kBlocksPerSm)
    implicit_gemm(const Convolution<T> p, FastDivmod row_packs, bool has_whole_packs) {
#if __CUDA_ARCH__ >= 800
  if constexpr (warpgroup::kIsAvailable || !Tile::kUsesWgmma) {
    follow_previous_kernel();
    write_padding(p);
    compute_regions<T, Tile>(p, row_packs, has_whole_packs);
  }
#endif
}

}  // namespace opgraft::sparse
