// What the CUDA kernels share: a point's window, and the weighted sum over it.
#pragma once

#include "problem.h"

namespace opgraft::grid_sample {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 256;

// `global + count` in one instruction. Given a plain sum, the compiler regroups the terms and
// spends three on each address.
template <class T>
__device__ T* advance(T* global, int count) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(global) : "r"(count), "n"(sizeof(T)));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Through the read-only path, which also frees the compiler to move loads above stores.
template <int N, class T>
__device__ Pack<T, N> load(const T* source) {
  constexpr int kBytes = N * sizeof(T);
  using Narrow = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
  using Wide = std::conditional_t<kBytes == 8, uint2, uint4>;
  using Bits = std::conditional_t<kBytes <= 4, Narrow, Wide>;
  return bit_cast<Pack<T, N>>(__ldg(reinterpret_cast<const Bits*>(source)));
}

template <int D>
struct Point {
  float coordinate[D];
};

// All loads come before the first use, so that they are in flight together.
template <class Coordinate, int Count, int D>
__device__ void load_points(const Coordinate* grid, const int (&index)[Count],
                            Point<D> (&points)[Count]) {
  for (int i = 0; i < Count; ++i) {
    const Coordinate* source = advance(reinterpret_cast<const Coordinate(*)[D]>(grid), index[i])[0];
    for (int d = 0; d < D; ++d) points[i].coordinate[d] = load<1>(source + d).items[0];
  }
}

// `index` counts through the whole grid.
template <class T, int Count, int D>
__device__ void load_points(const Problem<T>& p, const int (&index)[Count],
                            Point<D> (&points)[Count]) {
  if (std::is_same_v<T, float> || p.grid_is_float) {
    load_points(static_cast<const float*>(p.grid), index, points);
  } else {
    load_points(static_cast<const T*>(p.grid), index, points);
  }
}

// N channels of one point of y.
template <int N>
struct Sums {
  float items[N];

  // NaN if any of them is.
  __device__ float total() const {
    float sum = items[0];
    for (int c = 1; c < N; ++c) sum += items[c];
    return sum;
  }

  // To `count` channels that lie `stride` apart.
  template <class T>
  __device__ void scatter(T* y, int stride, int count) const {
    for (int c = 0; c < N; ++c, y = advance(y, stride)) {
      if (c < count) *y = items[c];
    }
  }
};

template <int K, int D>
struct Window {
  Span<K> spans[D];

  Window() = default;
  __device__ Window(const Axis* axes, const Point<D>& point) {
    for (int d = 0; d < D; ++d) spans[d] = axes[d].window<K>(point.coordinate[d]);
  }

  __device__ int first_pixel(const Axis* axes) const {
    int pixel = spans[0].first;
    for (int d = 1; d < D; ++d) pixel += spans[d].first * axes[d].stride();
    return pixel;
  }

  // `read(i, j, k)` gives a Pack of N channels from column i, row j and slice k of the window.
  template <int N, class Read>
  __device__ Sums<N> blend(const Read& read) const {
    Sums<N> sums{};
#pragma unroll
    for (int tap = 0; tap < power(K, D); ++tap) {
      const int i = tap % K;
      const int j = tap / K % K;
      const int k = tap / K / K;
      float weight = spans[1].weight[j];
      if constexpr (D == 3) weight *= spans[2].weight[k];
      weight *= spans[0].weight[i];
      const auto pixel = read(i, j, k);
      for (int c = 0; c < N; ++c) sums.items[c] += weight * pixel.items[c];
    }
    return sums;
  }

  // From `count` planes, at most N, that are at least K long on every axis.
  template <int N, class T>
  __device__ Sums<N> blend_planes(const Problem<T>& p, const T* first, int count) const {
    return blend<N>([&](int i, int j, int k) {
      const T* row = advance(first, j * p.axes[1].stride() + k * p.axes[2].stride());
      Pack<T, N> pixel;
      for (int c = 0; c < N; ++c) {
        pixel.items[c] = load<1>(row + i).items[0];
        row = advance(row, c + 1 < count ? p.pixels : 0);
      }
      return pixel;
    });
  }
};

// Out of line, to keep this rare path from costing the kernels registers.
template <int K, int D, class T>
__device__ __noinline__ void resample_nans(const Problem<T>& p, int image, int point, int begin,
                                           int end) {
#pragma unroll 1
  for (int channel = begin; channel < end; ++channel) {
    resample_if_nan<K, D>(p, image, channel, point);
  }
}

}  // namespace opgraft::grid_sample
