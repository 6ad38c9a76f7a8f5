// The kernel for long windows (antialiasing, area), where reading is the limit. It works in rounds.
// Threads stream down the input's columns and leave a few reduced rows in shared memory. Then each
// takes an output column, and uses every weight that it computes for all of those rows.
#pragma once

#include "cuda_column_sums.cuh"
#include "cuda_reduce_tiling.cuh"

namespace opgraft::resize {

inline constexpr int kMostReduceThreads = 256;

// One output column of every reduced row. Input pixel i is their column `start + i * stride`.
__device__ inline Values<kReducedRows> reduce_rows(const Axis& width, int pixel,
                                                   const float* reduced, int start, int stride) {
  const Window window = width.window(pixel);
  Values<kReducedRows> sums{};
  float total = 0;
#pragma unroll 4
  for (int input = window.begin; input < window.end; ++input) {
    const float weight = width.weight(window, input);
    const float* column = reduced + reduced_index(0, start + width.clamp(input) * stride);
#pragma unroll
    for (int row = 0; row < kReducedRows; ++row) sums[row] += weight * column[row * 32];
    total += weight;
  }
  return sums * __fdividef(1, total);
}

// Caps the registers just above what each variant needs: left alone, the compiler takes far more.
constexpr int least_reduce_blocks(bool packed, int open) {
  if (open == 4) return packed ? 2 : 3;
#if __CUDA_ARCH__ >= 800  // Before that, a multiprocessor has no room for 5.
  if (open == 1 && !packed) return 5;
#endif
  return 4;
}

template <class T, bool kPacked, int kOpen>
__global__ void __launch_bounds__(kMostReduceThreads, least_reduce_blocks(kPacked, kOpen))
    reduce_kernel(Geometry g, ReduceTiling tile, const T* __restrict__ x, T* __restrict__ y) {
  int block = blockIdx.x;
  const int first_channel = tile.channel_tiles.divmod(block) * tile.channels;
  const int first_pixel = tile.across.divmod(block) * tile.pixels;
  const int first_row = tile.down.divmod(block) * tile.rows;
  const int z = tile.slices.divmod(block);
  const int first_plane = block * tile.planes;
  const int end_row = ::min(first_row + tile.rows, g.height.out);
  const int planes = ::min(tile.planes, g.planes - first_plane);
  const int first_input = g.width.clamp(g.width.window(first_pixel).begin) & -tile.pixel_unit;

  ColumnSums<T, kPacked, kOpen> columns;
  int column = kPacked ? threadIdx.x * kPack<T> : threadIdx.x;
  for (int& source : columns.sources) {
    int plane = column;
    const int channel = first_channel + tile.channels.divmod(plane);
    const int pixel = first_input + tile.in_pixels.divmod(plane);
    const bool exists = plane < planes && pixel < g.width.in && channel < g.channels;
    source = first_plane * g.in_plane() +
             (exists ? plane * g.in_plane() + pixel * g.channels + channel : 0);
    column += blockDim.x;
  }

  Step<kOpen>* const steps = dynamic_shared<Step<kOpen>>();
  float* const reduced = reinterpret_cast<float*>(steps + tile.most_steps);
  y += first_plane * g.out_plane() + z * g.out_slice() + first_channel;

  for (int row = first_row; row < end_row; row += tile.rows_per_round) {
    const int rows = ::min(tile.rows_per_round, end_row - row);
    // The first row sees all of its window only if the open rows before it are run through.
    const int lead = row == first_row ? kOpen - 1 : 0;
    const int count = list_steps<columns.kBatch>(g, z, row - lead, row + rows, steps);
    __syncthreads();
    columns.follow(steps, count, x, -lead - 1, reduced);
    __syncthreads();

    for (int i = threadIdx.x; i < planes * tile.pixels * tile.channels; i += blockDim.x) {
      int plane = i;
      const int channel = tile.channels.divmod(plane);
      const int pixel = first_pixel + tile.pixels.divmod(plane);
      if (pixel >= g.width.out || first_channel + channel >= g.channels) continue;

      const int start = (plane * tile.in_pixels - first_input) * tile.channels + channel;
      const auto values = reduce_rows(g.width, pixel, reduced, start, tile.channels);
      T* to = y + (plane * g.out_plane() + row * g.out_row() + pixel * g.channels + channel);
#pragma unroll
      for (int r = 0; r < kReducedRows; ++r) {
        if (r < rows) to[r * g.out_row()] = values[r];
      }
    }
    if constexpr (kOpen == 1) break;  // Such a tile is one round, and saying so frees registers.
  }
}

// Launches nothing and returns false if a window is too large for a tile.
template <bool kPacked, int kOpen, class T>
bool try_reduce(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  constexpr int kCount = ColumnSums<T, kPacked, kOpen>::kCount;
  static_assert(kMostReduceColumns <= kMostReduceThreads * kCount);
  // Overlapping windows favour wide tiles, whose margins are read twice less often.
  constexpr int kUsualColumns = kOpen > 1 ? kMostReduceColumns : 128 * kCount;

  ReduceTiling tile;
  if (!plan_rounds<kOpen>(g, tile) ||
      !plan_columns(g, kPacked ? kPack<T> : 1, kUsualColumns, tile)) {
    return false;
  }
  const int threads = round_up(divide_up(tile.planes * tile.in_pixels * tile.channels, kCount), 32);
  const size_t bytes =
      tile.most_steps * sizeof(Step<kOpen>) + reduced_index(0, threads * kCount) * sizeof(float);
  const auto kernel = reduce_kernel<T, kPacked, kOpen>;

  const int64_t strips =
      int64_t{tile.channel_tiles} * tile.across * tile.slices * divide_up(g.planes, tile.planes);
  tile.rows = kOpen == 1 ? even_part(g.height.out, tile.rows_per_round)
                         : rows_for_whole_waves(g.height.out, strips, kOpen - 1,
                                                resident_blocks(kernel, threads, bytes));
  tile.down = divide_up(g.height.out, tile.rows);
  ctx.launch({strips * tile.down, threads, bytes}, kernel, g, tile, x, y);
  return true;
}

}  // namespace opgraft::resize
