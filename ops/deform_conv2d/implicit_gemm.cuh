// The convolution as an implicit GEMM: the columns of the im2col matrix exist only in shared
// memory. The warps are specialised: samplers produce those columns, and multipliers consume them
// on the tensor cores. tile.cuh describes one step of that pipeline.
#pragma once

#include "multiplier.cuh"
#include "sampler.cuh"

namespace opgraft::deform {

// The main loop keeps the columns and the bilinear taps in shared memory.
template <class Tile>
size_t main_loop_bytes(int step_groups) {
  return sizeof(typename Tile::Columns) +
         size_t{2} * step_groups * Tile::kPixels * sizeof(BilinearTaps);
}

// `p.x` must be channels-last.
template <class T, class Tile, bool k3xTf32>
__device__ void multiply_tile(const Problem<T>& p, const Plan& plan) {
  __shared__ OutputPixel out_pixels[Tile::kPixels];
  static_assert(sizeof(out_pixels) <= kStaticSharedBytes);
  auto* columns = reinterpret_cast<typename Tile::Columns*>(swizzled_memory);
  const Block<T, Tile> block(p, plan.output_blocks, plan.groups, out_pixels);

  // The shuffle tells the compiler that the branch below is warp-uniform.
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarp, 0);
  if (warp < Tile::kMultiplierWarps) {
    if constexpr (Tile::kUsesWgmma) warpgroup::increase_registers<Tile::kMultiplierRegisters>();
    const int output = warp % (Tile::kOutputs / 32) * Tile::kToNextWarp;
    const int out_pixel = warp / (Tile::kOutputs / 32) * Tile::kPixelsPerMultiplier;
    Multiplier<T, Tile, k3xTf32> multiplier(plan, block.group, block.within_group + output);
    multiplier.run(*columns, out_pixel);
    block_barrier();
    multiplier.store(block, output, out_pixel);
  } else {
    if constexpr (Tile::kUsesWgmma) warpgroup::decrease_registers<Tile::kSamplerRegisters>();
    const int out_pixel = (warp - Tile::kMultiplierWarps) * Tile::kPixelsPerSampler;
    auto* taps = reinterpret_cast<BilinearTaps*>(columns + 1) + 2 * plan.step_groups * out_pixel;
    Sampler<T, Tile>(p, plan, block.group, out_pixels + out_pixel, taps).run(*columns, out_pixel);
    block_barrier();
  }
  block.finish();
}

// On a target without wgmma, the kernel for a warpgroup tile is empty.
template <class T, class Tile, bool k3xTf32>
__global__ void __launch_bounds__(warpgroup::launch_bound(Tile::kUsesWgmma, Tile::kWarps* kWarp),
                                  Tile::kBlocksPerSm)
    multiply_tiles(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  if constexpr (warpgroup::kIsAvailable || !Tile::kUsesWgmma) {
    multiply_tile<T, Tile, k3xTf32>(p, plan);
  }
#endif
}

template <class T, class Tile>
bool has_wgmma() {
  return warpgroup::is_compiled_in(multiply_tiles<T, Tile, Tile::kHasResiduals>);
}

}  // namespace opgraft::deform
