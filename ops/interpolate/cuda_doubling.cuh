// Nearest neighbour to twice the height and width, as in every feature pyramid. It computes no
// coordinates, so a thread is cheap enough to make just one store, and memory is written in order.
#pragma once

#include "cuda_tools.cuh"

namespace opgraft::resize {

inline constexpr int kDoublingThreads = CudaTuning::kDoublingThreads;

template <class T, bool kChannelsLast>
__global__ void doubling_kernel(int packs, FastDivmod per_pixel, FastDivmod per_row,
                                const T* __restrict__ x, uint4* __restrict__ y) {
  const int pack = blockIdx.x * kDoublingThreads + threadIdx.x;
  if (pack >= packs) return;
  int row = pack;
  pdl_wait();
  pdl_launch_dependents();
  if constexpr (kChannelsLast) {
    const int channel = per_pixel.divmod(row);
    const int pixel = per_row.divmod(row);
    const int source = (row / 2 * per_row + pixel) / 2 * per_pixel + channel;
    y[pack] = reinterpret_cast<const uint4*>(x)[source];
  } else {
    const int column = per_row.divmod(row);
    const auto [a, b] = reinterpret_cast<const uint2*>(x)[row / 2 * per_row + column];
    y[pack] = sizeof(T) == 4 ? uint4{a, a, b, b}
                             : uint4{__byte_perm(a, 0, 0x1010), __byte_perm(a, 0, 0x3232),
                                     __byte_perm(b, 0, 0x1010), __byte_perm(b, 0, 0x3232)};
  }
}

template <class T>
bool try_doubling(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  const bool channels_last = g.channels > 1;
  if (!g.is_doubling() || misalignment(x) != 0 ||
      !is_pack_aligned(y, channels_last ? g.channels : g.width.out)) {
    return false;
  }
  const int packs = g.planes * g.out_plane() / kPack<T>;
  ctx.launch(
      {divide_up(packs, kDoublingThreads), kDoublingThreads, 0, kProgrammaticDependentLaunch},
      channels_last ? doubling_kernel<T, true> : doubling_kernel<T, false>, packs,
      FastDivmod(divide_up(g.channels, kPack<T>)),
      FastDivmod(channels_last ? g.width.out : g.width.out / kPack<T>), x,
      reinterpret_cast<uint4*>(y));
  return true;
}

}  // namespace opgraft::resize
