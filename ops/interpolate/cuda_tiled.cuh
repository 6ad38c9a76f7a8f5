// The sliding-window kernel that reads a tile of the input from shared memory. It is for enlarging,
// which is bound by writing y. If output rows are aligned (kPacked), a thread owns one pack of each
// row and stores it directly. Otherwise a thread's columns are blockDim.x apart, and the output is
// also collected in shared memory, so that it can be stored in packs.
#pragma once

#include <numeric>

#include "cuda_copy.cuh"
#include "cuda_sliding_window.cuh"

namespace opgraft::resize {

inline constexpr int kMaxTiledThreads = CudaTuning::kMaxTiledThreads;
inline constexpr int kMinTileRows = CudaTuning::kMinTileRows;

// The output columns of one thread.
template <class T, class S, bool kPacked>
inline constexpr int kTiledColumns = kPacked          ? kPack<T>
                                     : S::kWidth == 4 ? CudaTuning::kUnpackedCubicColumns
                                                      : CudaTuning::kUnpackedColumns;

// The layout of a tile in shared memory, in elements.
struct TileLayout {
  int row_pitch;
  int plane_pitch;
  int size;
};

// A tile is whole rows of several planes, or parts of rows of one plane.
struct Tiling {
  int planes, rows, pixels;
  FastDivmod across, down, slices;
  FastDivmod channels, row_length;
  int pixel_bytes;  // Offsets in bytes save the inner loop an instruction for each tap.
  TileLayout in, out;
  bool is_small;  // Whether the next kernel's blocks fit beside this grid.
};

template <class T, class S, bool kPacked>
__global__ void __launch_bounds__(kMaxTiledThreads)
    tiled_kernel(Geometry g, Tiling tile, const T* __restrict__ x, T* __restrict__ y) {
  constexpr int kCount = kTiledColumns<T, S, kPacked>;

  int block = blockIdx.x;
  const int first_pixel = tile.across.divmod(block) * tile.pixels;
  const int first_row = tile.down.divmod(block) * tile.rows;
  const int z = tile.slices.divmod(block);
  const int first_plane = block * tile.planes;
  const int pixels = ::min(tile.pixels, g.width.out - first_pixel);
  const int rows = ::min(tile.rows, g.height.out - first_row);
  const int planes = ::min(tile.planes, g.planes - first_plane);
  const bool whole_rows = tile.across == 1;

  const Span in_rows = inputs_of<S::kHeight>(g.height, first_row, rows);
  const Span in_pixels =
      whole_rows ? Span{0, g.width.in} : inputs_of<S::kWidth>(g.width, first_pixel, pixels);
  const Copy2d in_copy =
      whole_rows
          ? Copy2d{planes, in_rows.count * g.in_row(), g.in_plane(), tile.in.plane_pitch}
          : Copy2d{in_rows.count, in_pixels.count * g.channels, g.in_row(), tile.in.row_pitch};
  x += first_plane * g.in_plane() + in_rows.first * g.in_row() + in_pixels.first * g.channels;
  y += first_plane * g.out_plane() + z * g.out_slice() + first_row * g.out_row() +
       first_pixel * g.channels;

  T* const shared = dynamic_shared<T>();
  const Column<S::kDepth> slices(g.depth, z, 0, g.in_slice());
  int slice_starts[S::kDepth];
  pdl_wait();
  if (tile.is_small) pdl_launch_dependents();
#pragma unroll
  for (int k = 0; k < S::kDepth; ++k) {
    const T* slice = x + slices.offsets[k];
    slice_starts[k] = k * tile.in.size + misalignment(slice);
    fetch_rows(in_copy, slice, shared + slice_starts[k]);
  }
  const auto* row_taps = compute_row_taps<S::kHeight>(g.height, first_row, rows);

  Column<S::kWidth> columns[kCount];
  int targets[kCount];  // Negative for a column outside the tile.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int plane = kPacked ? threadIdx.x * kCount : threadIdx.x + i * blockDim.x;
    const int element = tile.row_length.divmod(plane);
    const bool is_inside = plane < planes && element < pixels * g.channels;
    int pixel = is_inside ? element + (kPacked ? i : 0) : 0;
    const int channel = tile.channels.divmod(pixel);
    const int start = (is_inside ? plane * tile.in.plane_pitch : 0) - in_pixels.first * g.channels;
    columns[i] = {g.width, first_pixel + pixel, (start + channel) * int{sizeof(T)},
                  tile.pixel_bytes};
    targets[i] = is_inside ? plane * tile.out.plane_pitch + element : -1;
  }
  wait_for_fetches();

  const auto load = [&](int row) {
    return weighted_sum(slices.weights, [&](int k) {
      const T* from = shared + slice_starts[k] + (row - in_rows.first) * tile.in.row_pitch;
      return sample(columns, [&](int bytes) {
        return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(from) + bytes);
      });
    });
  };
  if constexpr (kPacked) {
    if (targets[0] < 0) return;
    y += targets[0];
    slide_window(g.height, row_taps, rows, load, [&](const Values<kCount>& values) {
      store_pack(y, values);
      y += g.out_row();
    });
  } else {
    T* const gathered = shared + S::kDepth * tile.in.size + misalignment(y);
    T* row = gathered;
    slide_window(g.height, row_taps, rows, load, [&](const Values<kCount>& values) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (targets[i] >= 0) row[targets[i]] = values[i];
      }
      row += tile.out.row_pitch;
    });
    store_rows(whole_rows ? Copy2d{planes, rows * g.out_row(), tile.out.plane_pitch, g.out_plane()}
                          : Copy2d{rows, pixels * g.channels, tile.out.row_pitch, g.out_row()},
               gathered, y);
  }
}

// The layout for `rows` rows of `length` elements in each plane of the tile.
template <class T>
TileLayout lay_out(const Tiling& tile, int rows, int length, int row_stride, int plane_stride) {
  TileLayout layout;
  layout.row_pitch = matching_pitch<T>(length, row_stride);
  layout.plane_pitch = matching_pitch<T>(rows * layout.row_pitch, plane_stride);
  layout.size = round_up(tile.planes * layout.plane_pitch + kPack<T>, kPack<T>);
  return layout;
}

// Launches nothing and returns false if no tile fits.
template <class S, bool kPacked, class T>
bool try_tiled(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  constexpr int kCount = kTiledColumns<T, S, kPacked>;
  constexpr int kUsualThreads = kCount == CudaTuning::kUnpackedColumns
                                    ? CudaTuning::kUsualTiledThreadsUnpacked
                                    : CudaTuning::kUsualTiledThreads;
  constexpr int kUsualColumns = kUsualThreads * kCount;

  // If kPacked, each tile must start at a 16-byte boundary, which comes every `unit` pixels.
  const int unit = kPacked ? kPack<T> / std::gcd(kPack<T>, g.channels) : 1;
  const int max_units = kMaxTiledThreads * kCount / unit / g.channels;
  if (max_units * unit < std::min(int{CudaTuning::kMinTilePixels}, g.width.out)) return false;

  Tiling tile;
  tile.pixels = unit * even_part_size(g.width.out / unit, max_units);
  tile.across = divide_up(g.width.out, tile.pixels);
  tile.slices = g.depth.out;
  tile.channels = g.channels;
  tile.pixel_bytes = g.channels * sizeof(T);
  tile.row_length = tile.pixels * g.channels;
  const bool whole_rows = tile.across == 1;
  tile.planes =
      whole_rows ? even_part_size(g.planes, std::max(kUsualColumns / tile.row_length, 1)) : 1;
  const int in_pixels =
      whole_rows ? g.width.in : std::min(input_span(g.width, tile.pixels, S::kWidth), g.width.in);
  const int64_t strips = int64_t{tile.across} * g.depth.out * divide_up(g.planes, tile.planes);

  // Take the tallest tile of which several fit on an SM, and which still makes enough blocks.
  const int64_t target_blocks = CudaTuning::kTiledBlocksPerSm * multiprocessors();
  int rows = int(
      std::clamp<int64_t>(strips * g.height.out / target_blocks, kMinTileRows, kMaxRowsPerBlock));
  for (;; rows = tile.rows - 1) {
    tile.rows = even_part_size(g.height.out, rows);
    const int in_rows = std::min(input_span(g.height, tile.rows, S::kHeight), g.height.in);
    tile.in = lay_out<T>(tile, in_rows, in_pixels * g.channels, g.in_row(), g.in_plane());
    tile.out = kPacked ? TileLayout{g.out_row(), g.out_plane(), 0}
                       : lay_out<T>(tile, tile.rows, tile.row_length, g.out_row(), g.out_plane());
    const size_t bytes = (size_t{S::kDepth} * tile.in.size + tile.out.size) * sizeof(T);
    const bool is_min_height = tile.rows <= kMinTileRows;
    if (bytes <= (is_min_height ? CudaTuning::kMaxTileBytes : CudaTuning::kUsualTileBytes)) {
      tile.down = divide_up(g.height.out, tile.rows);
      tile.is_small =
          strips * tile.down <= CudaTuning::kSmallTiledGridBlocksPerSm * multiprocessors();
      const int threads = round_up(divide_up(tile.planes * tile.row_length, kCount), kWarp);
      ctx.launch({strips * tile.down, threads, bytes, kProgrammaticDependentLaunch},
                 tiled_kernel<T, S, kPacked>, g, tile, x, y);
      return true;
    }
    if (is_min_height) return false;
  }
}

}  // namespace opgraft::resize
