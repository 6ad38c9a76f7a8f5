// The convolution as a matrix product whose columns exist only in shared memory.
#pragma once

#include <algorithm>

#include "multiplier.cuh"
#include "sampler.cuh"

namespace opgraft::deform {

extern __shared__ __align__(warpgroup::kSwizzleBytes) uint4 swizzled_memory[];
inline constexpr size_t kStaticSharedBytes = size_t{2} * warpgroup::kSwizzleBytes;  // At most.

// Padded, so that a warp's stores meet in no bank.
template <class Tile>
inline constexpr int kResultPitch = Tile::kSites + 8;

// The columns and the taps, which the results then replace.
template <class T, class Tile>
size_t shared_bytes(int slots) {
  const size_t taps = size_t{2} * slots * Tile::kSites * sizeof(BilinearTaps);
  return std::max(sizeof(typename Tile::Columns) + taps,
                  sizeof(T) * Tile::kOutputs * kResultPitch<Tile>);
}

// A warp writes neighbours, in either layout.
template <class Tile, class T>
__device__ void copy_out(const Problem<T>& p, const T* results, const Site* sites, int count,
                         int first_output, int outputs) {
  const int warp = threadIdx.x / kWarp;
  if (p.y_channels_last) {
    for (int site = warp; site < count; site += Tile::kWarps) {
      T* to = &p.y_at(sites[site], first_output);
      for (int o = lane(); o < outputs; o += kWarp) to[o] = results[o * kResultPitch<Tile> + site];
    }
    return;
  }
  const int plane = p.sites();
  for (int site = lane(); site < count; site += kWarp) {
    T* to = &p.y_at(sites[site], first_output);
#pragma unroll 4
    for (int o = warp; o < outputs; o += Tile::kWarps)
      to[int64_t{o} * plane] = results[o * kResultPitch<Tile> + site];
  }
}

// `p.x` is channels-last.
template <class T, class Tile, bool kExact>
__device__ void multiply_tile(const Problem<T>& p, const Plan& plan) {
  __shared__ Site sites[Tile::kSites];
  static_assert(sizeof(sites) <= kStaticSharedBytes);
  auto* columns = reinterpret_cast<typename Tile::Columns*>(swizzled_memory);
  T* results = reinterpret_cast<T*>(swizzled_memory);
  int block = blockIdx.x;
  const int within_group = plan.output_blocks.divmod(block) * Tile::kOutputs;
  const int group = plan.groups.divmod(block);
  const int first_output = group * p.group_outputs() + within_group;
  const int outputs = ::min(Tile::kOutputs, p.group_outputs() - within_group);
  const int count = ::min(Tile::kSites, p.images * p.sites() - block * Tile::kSites);
  if (threadIdx.x < Tile::kSites) {
    sites[threadIdx.x] = p.site_at(block * Tile::kSites + ::min(int(threadIdx.x), count - 1));
  }
  __syncthreads();

  // The shuffle tells the compiler that a warp takes one branch.
  const int warp = __shfl_sync(~0U, threadIdx.x / kWarp, 0);
  if (warp < Tile::kMultipliers) {
    if constexpr (Tile::kByWarpgroups) warpgroup::grow_to<Tile::kMultiplierRegisters>();
    const int output = warp % (Tile::kOutputs / 32) * 32;
    const int site = warp / (Tile::kOutputs / 32) * Tile::kMultipliedSites;
    Multiplier<T, Tile, kExact> multiplier(plan, group, within_group + output);
    multiplier.run(*columns, site);
    meet();
    multiplier.store(results + output * kResultPitch<Tile> + site, kResultPitch<Tile>,
                     p.bias ? p.bias + first_output + output : nullptr, outputs - output);
  } else {
    if constexpr (Tile::kByWarpgroups) warpgroup::shrink_to<Tile::kSamplerRegisters>();
    const int site = (warp - Tile::kMultipliers) * Tile::kSampledSites;
    auto* taps = reinterpret_cast<BilinearTaps*>(columns + 1) + 2 * plan.slots * site;
    Sampler<T, Tile>(p, plan, group, sites + site, taps).run(*columns, site);
    meet();
  }
  __syncthreads();
  copy_out<Tile>(p, results, sites, count, first_output, outputs);
}

template <class Tile>
inline constexpr bool kTargetRuns = warpgroup::kIsAvailable || !Tile::kByWarpgroups;

// Where the target lacks the instructions, the bound of one thread tells the host so.
template <class T, class Tile, bool kExact>
__global__ void __launch_bounds__(kTargetRuns<Tile> ? Tile::kWarps * kWarp : 1, Tile::kResident)
    multiply_tiles(const __grid_constant__ Problem<T> p, const __grid_constant__ Plan plan) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  if constexpr (kTargetRuns<Tile>) multiply_tile<T, Tile, kExact>(p, plan);
#endif
}

template <class T>
bool has_warpgroups() {
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, multiply_tiles<T, WarpgroupTile, false>));
  return code.maxThreadsPerBlock >= WarpgroupTile::kWarps * kWarp;
}

}  // namespace opgraft::deform
