// Walks straight over global memory. That suits channels-last, where a tap is a whole pack, and
// shrinking, where most of a staged tile would go unread. It also takes what no tile can hold.
#pragma once

#include "cuda_walk.cuh"

namespace opgraft::resize {

inline constexpr int kDirectThreads = 128;
inline constexpr int kDirectColumns = 4;  // For a thread that has no pack.

struct DirectGrid {
  int columns;  // Of all planes: elements, or packs.
  int rows;     // For a block.
  FastDivmod per_pixel, per_row;
  FastDivmod column_blocks, row_blocks;
};

template <class T, class S, bool kPacked>
__global__ void __launch_bounds__(kDirectThreads)
    direct_kernel(Geometry g, DirectGrid grid, const T* __restrict__ x, T* __restrict__ y) {
  constexpr int kCount = kPacked ? 1 : kDirectColumns;
  constexpr int kLength = kPacked ? kPack<T> : 1;

  int z = blockIdx.x;
  const int first_column = grid.column_blocks.divmod(z) * kDirectThreads * kCount + threadIdx.x;
  const int first_row = grid.row_blocks.divmod(z) * grid.rows;
  const int rows = ::min(grid.rows, g.height.out - first_row);
  const auto* row_taps = share_row_taps<S::kHeight>(g.height, first_row, rows);
  const Column<S::kDepth> slices(g.depth, z, 0, g.in_slice());

  Column<S::kWidth> columns[kCount];
  int targets[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int plane = ::min(first_column + i * kDirectThreads, grid.columns - 1);
    const int channel = grid.per_pixel.divmod(plane) * kLength;
    const int pixel = grid.per_row.divmod(plane);
    columns[i] = {g.width, pixel, plane * g.in_plane() + channel, g.channels};
    targets[i] = plane * g.out_plane() + pixel * g.channels + channel;
  }
  __syncthreads();
  if (first_column >= grid.columns) return;

  const auto load = [&](int row) {
    return weighted_sum(slices.weights, [&](int k) {
      const T* from = x + (slices.offsets[k] + row * g.in_row());
      if constexpr (kPacked) {
        return weighted_sum(columns[0].weights, [&](int tap) {
          return widen<T>(load_pack(from + columns[0].offsets[tap]));
        });
      } else {
        return sample(columns, [&](int offset) { return from[offset]; });
      }
    });
  };
  y += z * g.out_slice() + first_row * g.out_row();
  walk(g.height, row_taps, rows, load, [&](const auto& values) {
    if constexpr (kPacked) {
      store_pack(y + targets[0], values);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (first_column + i * kDirectThreads < grid.columns) y[targets[i]] = values[i];
      }
    }
    y += g.out_row();
  });
}

template <class S, bool kPacked, class T>
void launch_direct(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  DirectGrid grid;
  grid.per_pixel = g.channels / (kPacked ? kPack<T> : 1);
  grid.per_row = g.width.out;
  grid.columns = g.planes * g.width.out * grid.per_pixel;
  grid.column_blocks = divide_up(grid.columns, kDirectThreads * (kPacked ? 1 : kDirectColumns));

  // Long walks reuse input rows, but the GPU must have enough blocks to hide their latency.
  const int64_t one_row_blocks = int64_t{grid.column_blocks} * g.depth.out * g.height.out;
  const int most_rows = g.height.step < 1 ? 4 * S::kHeight : 4;
  const int64_t rows = std::clamp<int64_t>(one_row_blocks / (8 * multiprocessors()), 1, most_rows);
  grid.rows = even_part(g.height.out, int(rows));
  grid.row_blocks = divide_up(g.height.out, grid.rows);

  const int64_t blocks = int64_t{grid.column_blocks} * grid.row_blocks * g.depth.out;
  ctx.launch({blocks, kDirectThreads}, direct_kernel<T, S, kPacked>, g, grid, x, y);
}

}  // namespace opgraft::resize
