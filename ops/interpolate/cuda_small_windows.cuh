// The kernel for mode `area` with windows of a few pixels, as when a map shrinks by less than half.
// A thread loads a whole window at once, so there is nothing to share or to reduce.
#pragma once

#include "cuda_pooling.cuh"

namespace opgraft::resize {

inline constexpr int kSmallWindowThreads = CudaTuning::kSmallWindowThreads;

struct SmallWindows {
  PooledAxis height, width;
  FastDivmod per_pixel;  // Threads.
  int channels;
  int threads;
};

// A window has at most `Rows` by `Columns` pixels. A thread takes `Channels` channels: one, the
// three of an RGB pixel, or a pack.
template <class T, int Channels, int Rows, int Columns>
__global__ void __launch_bounds__(kSmallWindowThreads, CudaTuning::kSmallWindowBlocksPerSm)
    small_windows_kernel(const __grid_constant__ SmallWindows p, const T* __restrict__ x,
                         T* __restrict__ y) {
  const int thread = blockIdx.x * kSmallWindowThreads + threadIdx.x;
  if (thread >= p.threads) return;
  int plane = thread;
  const int channel = p.per_pixel.divmod(plane) * Channels;
  const Span columns = p.width.window(p.width.out.divmod(plane));
  const Span rows = p.height.window(p.height.out.divmod(plane));
  x += ((plane * p.height.in + rows.first) * p.width.in + columns.first) * p.channels + channel;
  pdl_wait();
  pdl_launch_dependents();

  constexpr bool kIsPack = Channels == kPack<T>;
  using Loaded = std::conditional_t<kIsPack, uint4, Elements<T, Channels>>;
  Loaded window[Rows][Columns] = {};
#pragma unroll
  for (int j = 0; j < Rows; ++j) {
#pragma unroll
    for (int i = 0; i < Columns; ++i) {
      if (j >= rows.count || i >= columns.count) continue;
      window[j][i] =
          *reinterpret_cast<const Loaded*>(advance(x, (j * p.width.in + i) * p.channels));
    }
  }
  Values<Channels> sum{};
#pragma unroll
  for (int tap = 0; tap < Rows * Columns; ++tap) {
    const Loaded& pixel = window[tap / Columns][tap % Columns];
    if constexpr (kIsPack) {
      sum.add(1, widen<T>(pixel));
    } else {
      for (int c = 0; c < Channels; ++c) sum[c] += pixel.items[c];
    }
  }
  const Values<Channels> mean = sum * __fdividef(1, float(rows.count * columns.count));
  if constexpr (kIsPack) {
    store_pack(y + thread * Channels, mean);
  } else {
    for (int c = 0; c < Channels; ++c) y[thread * Channels + c] = mean[c];
  }
}

}  // namespace opgraft::resize
