// The kernel for long windows (antialiasing, area), which is bound by reading x. It works in rounds
// of two passes. In the vertical pass, threads stream down the input's columns and store a few
// reduced rows in shared memory. In the horizontal pass, each thread takes an output column, and
// applies each weight that it computes to all of those rows.
//
// `kOpenRows` is the number of output rows whose sums a thread accumulates at once: more than one
// where their windows overlap (see cuda_schedule.cuh). With `kPacked`, it loads 16 bytes at a time.
#pragma once

#include "cuda_column_sums.cuh"
#include "cuda_reduce_tiling.cuh"

namespace opgraft::resize {

inline constexpr int kMaxReduceThreads = CudaTuning::kMaxReduceThreads;

// The horizontal pass for one output column of every reduced row. Input pixel i is in their column
// `start + i * stride`.
__device__ inline Values<kReducedRows> reduce_rows(const Axis& width, int pixel,
                                                   const float* reduced, int start, int stride) {
  const Window window = width.window(pixel);
  Values<kReducedRows> sums{};
  float total = 0;
#pragma unroll CudaTuning::kReduceUnroll
  for (int input = window.begin; input < window.end; ++input) {
    const float weight = width.weight(window, input);
    // In the layout of reduced_index, the rows of a column are 32 words apart.
    const float* column = reduced + reduced_index(0, start + width.clamp(input) * stride);
#pragma unroll
    for (int row = 0; row < kReducedRows; ++row) sums[row] += weight * column[row * 32];
    total += weight;
  }
  return sums * __fdividef(1, total);
}

// The second argument of __launch_bounds__.
constexpr int reduce_blocks_per_sm(bool packed, int open) {
  if (open == 4)
    return packed ? CudaTuning::kReduceBlocksPerSmCubicPacked
                  : CudaTuning::kReduceBlocksPerSmCubicUnpacked;
#if __CUDA_ARCH__ >= 800
  if (open == 1 && !packed) return CudaTuning::kReduceBlocksPerSmOneRowUnpacked;
#endif
  return CudaTuning::kReduceBlocksPerSm;
}

template <class T, bool kPacked, int kOpenRows>
__global__ void __launch_bounds__(kMaxReduceThreads, reduce_blocks_per_sm(kPacked, kOpenRows))
    reduce_kernel(Geometry g, ReduceTiling tile, const T* __restrict__ x, T* __restrict__ y) {
  int block = blockIdx.x;
  const int first_channel = tile.channel_tiles.divmod(block) * tile.channels;
  const int first_pixel = tile.across.divmod(block) * tile.pixels;
  const int first_row = tile.down.divmod(block) * tile.rows;
  const int z = tile.slices.divmod(block);
  const int first_plane = block * tile.planes;
  const int end_row = ::min(first_row + tile.rows, g.height.out);
  const int planes = ::min(tile.planes, g.planes - first_plane);
  // Rounded down to a multiple of pixel_unit, which is a power of two.
  const int first_input = g.width.clamp(g.width.window(first_pixel).begin) & -tile.pixel_unit;

  ColumnSums<T, kPacked, kOpenRows> columns;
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

  Step<kOpenRows>* const steps = dynamic_shared<Step<kOpenRows>>();
  float* const reduced = reinterpret_cast<float*>(steps + tile.max_steps);
  y += first_plane * g.out_plane() + z * g.out_slice() + first_channel;

  for (int row = first_row; row < end_row; row += tile.rows_per_round) {
    const int rows = ::min(tile.rows_per_round, end_row - row);
    // The first row's window starts while earlier rows are still open. So the first round also runs
    // through those rows, and discards them.
    const int warmup_rows = row == first_row ? kOpenRows - 1 : 0;
    const int count = list_steps<columns.kBatch>(g, z, row - warmup_rows, row + rows, steps);
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    columns.accumulate(steps, count, x, -warmup_rows - 1, reduced);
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
    // With one open row, a tile is always a single round. Telling the compiler so frees registers.
    if constexpr (kOpenRows == 1) break;
  }
}

// Launches nothing and returns false if a window is too large for a tile.
template <bool kPacked, int kOpenRows, class T>
bool try_reduce(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  constexpr int kCount = ColumnSums<T, kPacked, kOpenRows>::kCount;
  static_assert(kMaxReduceColumns <= kMaxReduceThreads * kCount);
  constexpr int kUsualColumns =
      kOpenRows > 1 ? kMaxReduceColumns : CudaTuning::kUsualReduceThreads * kCount;

  ReduceTiling tile;
  if (!plan_rounds<kOpenRows>(g, tile) ||
      !plan_columns(g, kPacked ? kPack<T> : 1, kUsualColumns, tile)) {
    return false;
  }
  const int threads =
      round_up(divide_up(tile.planes * tile.in_pixels * tile.channels, kCount), kWarp);
  const size_t bytes =
      tile.max_steps * sizeof(Step<kOpenRows>) + reduced_index(0, threads * kCount) * sizeof(float);
  const auto kernel = reduce_kernel<T, kPacked, kOpenRows>;

  const int64_t strips =
      int64_t{tile.channel_tiles} * tile.across * tile.slices * divide_up(g.planes, tile.planes);
  tile.rows = kOpenRows == 1 ? even_part_size(g.height.out, tile.rows_per_round)
                             : rows_for_whole_waves(g.height.out, strips, kOpenRows - 1,
                                                    resident_blocks(kernel, threads, bytes));
  tile.down = divide_up(g.height.out, tile.rows);
  ctx.launch({strips * tile.down, threads, bytes, kProgrammaticDependentLaunch}, kernel, g, tile, x,
             y);
  return true;
}

}  // namespace opgraft::resize
