// The convolution as an explicit GEMM, for layers whose weights outweigh their im2col columns, as
// at the end of a backbone. The implicit GEMM would reorder all those weights on every call. Here
// columns.cuh writes the columns in the weights' own order, and this kernel reads the weights as
// they are.
#pragma once

#include "explicit_sums.cuh"

namespace opgraft::deform {

struct ExplicitPlan {
  const uint4* columns;
  int depth_packs;           // The packs of a filter.
  int split_packs;           // Those that one block multiplies. They are whole lines.
  FastDivmod output_blocks;  // Per group.
  FastDivmod groups;
};

// `p.weight` must be aligned to 16 bytes.
template <class T, class Tile>
__device__ void multiply_column_tile(const Problem<T>& p, const ExplicitPlan& plan) {
  using Sums = std::conditional_t<sizeof(T) == 2, WarpgroupSums<T, Tile>, Tf32Sums<Tile>>;
  __shared__ OutputPixel out_pixels[Tile::kPixels];
  static_assert(sizeof(out_pixels) <= kStaticSharedBytes);
  const Block<T, Tile> block(p, plan.output_blocks, plan.groups, out_pixels);
  const int first_pack = blockIdx.y * plan.split_packs;
  const int depth = ::min(plan.split_packs, plan.depth_packs - first_pack);
  const int first_filter = block.group * p.group_outputs() + block.within_group;
  const int first_column = block.first_out_pixel * p.groups + block.group;
  const LineCopier<Tile::kOutputs, Tile::kWarps> filters(
      reinterpret_cast<const uint4*>(p.weight) + first_filter * plan.depth_packs + first_pack,
      block.outputs, plan.depth_packs, depth);
  const LineCopier<Tile::kPixels, Tile::kWarps> columns(
      plan.columns + first_column * plan.depth_packs + first_pack, block.pixels,
      p.groups * plan.depth_packs, depth);
  const auto stage = [](unsigned step) {
    return swizzled_memory + step % Tile::kStages * Tile::kStagePacks;
  };
  constexpr int kAhead = Tile::kStages - 1 - Sums::kBusyStages;
  constexpr int kToColumns = Tile::kOutputs * kLinePacks;

  // The previous kernel writes only the columns, so the first weights can be on their way already.
  for (int step = 0; step < kAhead; ++step) filters.start(step, stage(step));
  pdl_wait();
  for (int step = 0; step < kAhead; ++step) {
    columns.start(step, stage(step) + kToColumns);
    commit_copies();
  }

  Sums sums;
#pragma unroll 1
  for (int step = 0; step * kLinePacks < depth; ++step) {
    wait_for_copies<kAhead - 1>();
    if constexpr (sizeof(T) == 2) warpgroup::fence_async_proxy();
    __syncthreads();  // All copies of this step have arrived, and the stage to be filled is free.
    filters.start(step + kAhead, stage(step + kAhead));
    columns.start(step + kAhead, stage(step + kAhead) + kToColumns);
    commit_copies();
    sums.add(stage(step));
  }
  sums.complete();
  wait_for_copies<0>();
  __syncthreads();  // The results take the place of the stages.
  sums.store(block);
  block.finish();
}

// On a target without wgmma, the kernels for 16-bit types are empty.
template <class T, class Tile>
__global__ void __launch_bounds__(warpgroup::launch_bound(sizeof(T) == 2, Tile::kWarps* kWarp), 1)
    multiply_columns(const __grid_constant__ Problem<T> p,
                     const __grid_constant__ ExplicitPlan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  if constexpr (warpgroup::kIsAvailable || sizeof(T) == 4) multiply_column_tile<T, Tile>(p, plan);
#endif
}

}  // namespace opgraft::deform
