// The mean over a bin of a box that is not rotated is separable: a pixel's weight is that of its
// row times that of its column. Neighbouring samples share pixels, so a block first lists the
// distinct rows and columns of its bins. Each pixel is then loaded once, not once for each sample.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::roi {

// A row or a column, with the sum of its weights over a bin's samples.
struct alignas(8) AxisTap {
  int offset;  // In pixels.
  float weight;
};

// The taps of one bin along one axis. It lives in shared memory.
struct TapList {
  static constexpr int kCapacity = CudaTuning::kMaxListedTaps;
  AxisTap taps[kCapacity];
  int count;

  // The axis has `size` pixels, which are `stride` apart. Returns false if the taps do not fit.
  __device__ bool fill(const BoxAxis& axis, int bin, int size, int stride) {
    // The samples are in order, so only the two latest taps can get more weight.
    AxisTap older{-1, 0};
    AxisTap newer{-1, 0};
    int listed = 0;
    const auto add = [&](int offset, float weight) {
      if (offset == newer.offset) {
        newer.weight += weight;
      } else if (offset == older.offset) {
        older.weight += weight;
      } else {
        if (listed >= 2) taps[listed - 2] = older;
        older = newer;
        newer = {offset, weight};
        ++listed;
      }
    };
#pragma unroll 1
    for (int sample = 0; sample < axis.samples && listed <= kCapacity; ++sample) {
      const float at = axis.position(bin, sample);
      if (!is_near_axis(at, size)) continue;
      const LinearTaps pair(at, size);
      add(pair.low * stride, 1 - pair.fraction);
      add(pair.high * stride, pair.fraction);
    }
    if (listed > kCapacity) return false;
    if (listed >= 2) taps[listed - 2] = older;
    if (listed >= 1) taps[listed - 1] = newer;
    count = listed;
    return true;
  }

  template <class T>
  __device__ bool fill(const Problem<T>& p, const Region& region, bool is_row, int bin) {
    const Map<T>& map = p.maps[region.level];
    return fill(is_row ? region.down : region.across, bin, is_row ? map.height : map.width,
                is_row ? map.width : 1);
  }
};

// The mean of one bin. `load(pixel)` reads N channels, and `widen` converts them to Values<N>. The
// loads of a patch of `Rows` rows are issued together.
template <int N, int Rows, class Load, class Widen>
__device__ Values<N> separable_mean(const Region& region, const TapList& rows,
                                    const TapList& columns, const Load& load, const Widen& widen) {
  constexpr int kColumns = CudaTuning::kPatchColumns;
  static_assert(TapList::kCapacity % kColumns == 0 && TapList::kCapacity % Rows == 0);
  const int height = rows.count;
  const int width = columns.count;
  Values<N> total{};
#pragma unroll 1
  for (int left = 0; left < width; left += kColumns) {
    AxisTap across[kColumns];
    for (int i = 0; i < kColumns; ++i) across[i] = columns.taps[left + i];
#pragma unroll 1
    for (int top = 0; top < height; top += Rows) {
      const auto exists = [&](int j, int i) {
        return (j == 0 || top + j < height) && (i == 0 || left + i < width);
      };
      AxisTap down[Rows];
      decltype(load(0)) patch[Rows][kColumns];
#pragma unroll
      for (int j = 0; j < Rows; ++j) {
        down[j] = rows.taps[top + j];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (exists(j, i)) patch[j][i] = load(down[j].offset + across[i].offset);
        }
      }
#pragma unroll
      for (int j = 0; j < Rows; ++j) {
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          if (exists(j, i)) total.add(down[j].weight * across[i].weight, widen(patch[j][i]));
        }
      }
    }
  }
  const float samples = float(region.down.samples) * float(region.across.samples);
  return total * __frcp_rn(fmaxf(samples, 1));
}

// A block takes `rows` by `columns` bins of one box, and `runs` runs of a thread's channels.
struct SeparableTiling {
  FastDivmod rows, columns;
  int runs;
  FastDivmod across, down, parts;  // The number of blocks along each of these.
};

inline constexpr int kSeparableThreads = CudaTuning::kSeparableThreads;
inline constexpr int kMaxTileSide = CudaTuning::kMaxSeparableTileSide;
static_assert(2 * kMaxTileSide <= kSeparableThreads, "a thread fills one list");

// For any layout. A thread computes N channels of one bin at a time.
template <class T, int N>
__global__ void __launch_bounds__(kSeparableThreads, CudaTuning::kSeparableBlocksPerSm<N>)
    align_separable(const __grid_constant__ Problem<T> p,
                    const __grid_constant__ SeparableTiling tiling) {
  __shared__ TapList lists[2 * kMaxTileSide];  // The tile's rows, and then its columns.
  __shared__ Region shared_region;
  int box = blockIdx.x;
  const int first_column = tiling.across.divmod(box) * tiling.columns;
  const int first_row = tiling.down.divmod(box) * tiling.rows;
  const int first_run = tiling.parts.divmod(box) * tiling.runs;
  pdl_wait();
  pdl_launch_dependents();
  bool fits = true;
  if (const int list = threadIdx.x; list < tiling.rows + tiling.columns) {
    const Region own = p.region(box);
    if (list == 0) shared_region = own;
    const bool is_row = list < tiling.rows;
    fits =
        lists[list].fill(p, own, is_row, list + (is_row ? first_row : first_column - tiling.rows));
  }
  const bool is_listed = __syncthreads_and(fits) != 0;

  const Region& region = shared_region;
  const Map<T>& map = p.maps[region.level];
  const int pixel_bytes = (p.x_channels_last ? p.channels : 1) * sizeof(T);
  const int channel_stride = p.x_channels_last ? 1 : map.pixels();
  const T* image = map.data + int64_t{region.image} * p.channels * map.pixels();
  const int items = tiling.rows * tiling.columns * tiling.runs;
#pragma unroll 1
  for (int item = threadIdx.x; item < items; item += kSeparableThreads) {
    int run = item;
    const int within_row = tiling.columns.divmod(run);
    const int within_column = tiling.rows.divmod(run);
    const int row = first_row + within_column;
    const int column = first_column + within_row;
    const int first = (first_run + run) * N;
    if (row >= p.rows || column >= p.columns || first >= p.channels) continue;
    if (!is_listed) {
      p.template pool_channels<Mode::avg, N>(box, first, row, column);
      continue;
    }
    const T* planes[N];  // Past the last channel, the last one repeats.
    for (int c = 0; c < N; ++c) {
      planes[c] = image + int64_t{::min(first + c, p.channels - 1)} * channel_stride;
    }
    struct Channels {
      T items[N];
    };
    const auto load = [&](int pixel) {
      Channels loaded;
      for (int c = 0; c < N; ++c) loaded.items[c] = *advance_bytes(planes[c], pixel, pixel_bytes);
      return loaded;
    };
    const auto to_floats = [](const Channels& loaded) {
      Values<N> values;
      for (int c = 0; c < N; ++c) values[c] = loaded.items[c];
      return values;
    };
    const Values<N> mean = separable_mean<N, CudaTuning::kSeparablePatchRows<N>>(
        region, lists[within_column], lists[tiling.rows + within_row], load, to_floats);
    for (int c = 0; c < N; ++c) {
      if (first + c < p.channels) p.y_at(box, first + c, row * p.columns + column) = mean[c];
    }
  }
}

}  // namespace opgraft::roi
