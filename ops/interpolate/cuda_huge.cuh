// The kernel with one block per output, for windows of hundreds of inputs per side, which fit in no
// tile.
#pragma once

#include "cuda_tools.cuh"

namespace opgraft::resize {

inline constexpr int kHugeThreads = CudaTuning::kHugeThreads;

template <class T>
__global__ void __launch_bounds__(kHugeThreads, 1)
    huge_window_kernel(Geometry g, const T* __restrict__ x, T* __restrict__ y) {
  const int pixel = blockIdx.x / g.channels;
  const int row = pixel / g.width.out;
  const int slice = row / g.height.out;
  const Window across = g.width.window(pixel % g.width.out);
  const Window down = g.height.window(row % g.height.out);
  const Window deep = g.depth.window(slice % g.depth.out);
  x += slice / g.depth.out * g.in_plane() + blockIdx.x % g.channels;

  // The threads along threadIdx.x share a row of the window. The rows are summed in double, since
  // there are so many that fp32 would lose accuracy.
  double sum = 0;
  double total = 0;
  for (int k = deep.begin; k < deep.end; ++k) {
    for (int j = down.begin + threadIdx.y; j < down.end; j += blockDim.y) {
      const float row_weight = g.depth.weight(deep, k) * g.height.weight(down, j);
      float row_sum = 0;
      float row_total = 0;
      const T* from = x + (g.depth.clamp(k) * g.in_slice() + g.height.clamp(j) * g.in_row());
#pragma unroll CudaTuning::kHugeUnroll
      for (int i = across.begin + threadIdx.x; i < across.end; i += blockDim.x) {
        const float weight = g.width.weight(across, i);
        row_sum += weight * from[g.width.clamp(i) * g.channels];
        row_total += weight;
      }
      sum += row_weight * row_sum;
      total += row_weight * row_total;
    }
  }

  __shared__ double sums[kHugeThreads];
  __shared__ double totals[kHugeThreads];
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int partner = kHugeThreads / 2; partner > 0; partner /= 2) {
    if (thread / partner == 1) {
      sums[thread] = sum;
      totals[thread] = total;
    }
    __syncthreads();
    if (thread < partner) {
      sum += sums[thread + partner];
      total += totals[thread + partner];
    }
  }
  if (thread == 0) y[blockIdx.x] = float(sum / total);
}

template <class T>
void launch_huge(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  // One warp per row of the window. Shorter rows get fewer threads, and if there are too few rows
  // to occupy the block, each gets more.
  int across = 1;
  while (across < std::min(g.width.max_taps, int{kWarp})) across *= 2;
  while (kHugeThreads / across > g.height.max_taps) across *= 2;
  ctx.launch({g.planes * g.out_plane(), {across, kHugeThreads / across}}, huge_window_kernel<T>, g,
             x, y);
}

}  // namespace opgraft::resize
