// The kernel for warps of contiguous tensors. Read from global memory, each tap of each channel
// costs a warp one cache lookup per row that it touches, and those lookups, not bandwidth, set the
// pace. So a block takes a tile of points and stages the box that they cover in shared memory.
#pragma once

#include "box.cuh"

namespace opgraft::grid_sample {

// A warp takes a row of the tile, and a thread several points along the last axis.
template <int K, int D>
struct Tile {
  static constexpr int kPoints = K == 4 ? 2 : 4;
  static constexpr int kWidth = 32;
  static constexpr int kHeight = kThreads / kWidth * (D == 2 ? kPoints : 1);
  static constexpr int kDepth = D == 2 ? 1 : kPoints;
  static constexpr int kTexels = 4096;
  static constexpr int kBlocksPerSm = K == 4 || D == 3 ? 3 : 4;
};

// The grid is tiles across x shares of channels, by tiles down, by layers of tiles x images.
template <int K, int D, class T>
__global__ void __launch_bounds__(kThreads, Tile<K, D>::kBlocksPerSm)
    sample_tiles(const __grid_constant__ Problem<T> p, int share, int run) {
  using Shape = Tile<K, D>;
  constexpr int kPoints = Shape::kPoints;
  constexpr int kChannels = kTexelChannels<T>;
  __shared__ alignas(16) Texel<T> texels[Shape::kTexels];

  const unsigned across = divide_up(unsigned(p.extents[0]), Shape::kWidth);
  const unsigned layers = D == 2 ? 1 : divide_up(unsigned(p.extents[2]), Shape::kDepth);
  const int image = blockIdx.z / layers;
  const int begin = blockIdx.x / across * share;
  const int end = begin + ::min(share, p.channels - begin);
  const int column = blockIdx.x % across * Shape::kWidth + threadIdx.x % Shape::kWidth;
  const int row =
      blockIdx.y * Shape::kHeight + threadIdx.x / Shape::kWidth * (D == 2 ? kPoints : 1);
  const int slice = blockIdx.z % layers * Shape::kDepth;

  // Threads past an edge of y repeat the points on it, which leaves the box as it is.
  const int step = D == 2 ? p.extents[0] : p.extents[0] * p.extents[1];
  const int along = p.extents[D - 1] - (D == 2 ? row : slice);
  const int count = column < p.extents[0] && row < p.extents[1] ? along : 0;
  const int point = ::min(column, p.extents[0] - 1) +
                    p.extents[0] * (::min(row, p.extents[1] - 1) + p.extents[1] * slice);
  int indices[kPoints];
  for (int i = 0; i < kPoints; ++i) {
    indices[i] = image * p.points + point + clamp(along - 1, 0, i) * step;
  }
  Point<D> points[kPoints];
  load_points(p, indices, points);
  Window<K, D> windows[kPoints];
  for (int i = 0; i < kPoints; ++i) windows[i] = {p.axes, points[i]};

  const Box<D> box(windows, run);
  const T* x = p.x_at(image, begin);
  T* y = p.y_at(image, begin, point);
  float total = 0;
  const auto write = [&](int i, int channels, const Sums<kChannels>& sums) {
    sums.scatter(advance(y, i * step), p.points, i < count ? channels : 0);
    total += sums.total();
  };
  const auto for_each_texel = [&](const auto& body) {
#pragma unroll 1
    for (int channels = end - begin; channels > 0; channels -= kChannels) {
      body(channels);
      x += int64_t{kChannels} * p.pixels;
      y += int64_t{kChannels} * p.points;
    }
  };

  int firsts[kPoints];
  if (box.volume() <= Shape::kTexels) {
    for (int i = 0; i < kPoints; ++i) firsts[i] = box.offset(windows[i]);
    const Stager<D, T> stager(p, box, run);
    x += box.first_pixel(p.axes);
    for_each_texel([&](int channels) {
      stager.copy(x, channels, texels);
      __syncthreads();
#pragma unroll
      for (int n = 0; n < kPoints; ++n) {
        write(n, channels, windows[n].template blend<kChannels>([&](int i, int j, int k) {
          return texels[firsts[n] + box.offset(i, j, k)];
        }));
      }
      if (channels > kChannels) __syncthreads();
    });
  } else {
    for (int i = 0; i < kPoints; ++i) firsts[i] = windows[i].first_pixel(p.axes);
    for_each_texel([&](int channels) {
#pragma unroll
      for (int n = 0; n < kPoints; ++n) {
        write(n, channels,
              windows[n].template blend_planes<kChannels>(p, advance(x, firsts[n]), channels));
      }
    });
  }
  if (!isnan(total)) return;
  for (int i = 0; i < ::min(count, kPoints); ++i) {
    resample_nans<K, D>(p, image, point + i * step, begin, end);
  }
}

}  // namespace opgraft::grid_sample
