// What the CUDA kernels share: a point's window, and the weighted sum over it.
#pragma once

#include "device.cuh"
#include "problem.h"

namespace opgraft::grid_sample {

template <int D>
struct Point {
  float distance[D];  // From the first edge of each axis.
};

// `index` counts through the whole grid. The grid's type is tested once, outside the loop, so that
// the loads overlap.
template <class T, int Count, int D>
__device__ void load_points(const Problem<T>& p, const int (&index)[Count],
                            Point<D> (&points)[Count]) {
  const auto from = [&](const auto* grid) {
    for (int i = 0; i < Count; ++i) {
      const auto* source = *advance(grid, index[i]);
      for (int d = 0; d < D; ++d) points[i].distance[d] = from_edge(load<1>(source + d).items[0]);
    }
  };
  if (p.grid.is_fp32()) {
    from(p.grid.template as<float[D]>());
  } else {
    from(p.grid.template as<T[D]>());
  }
  if (!p.reflects) return;
  for (Point<D>& point : points) {
    for (float& distance : point.distance) distance = reflect(distance);
  }
}

template <int K, int D>
struct Window {
  Span<K> spans[D];

  Window() = default;
  __device__ Window(const Axis* axes, const Point<D>& point) {
    for (int d = 0; d < D; ++d) spans[d] = axes[d].window<K>(point.distance[d]);
  }

  __device__ int first_pixel(const Axis* axes) const {
    int pixel = spans[0].first;
    for (int d = 1; d < D; ++d) pixel += spans[d].first * axes[d].stride();
    return pixel;
  }

  // `read(i, j, k)` gives a Pack of N channels from column i, row j and slice k of the window.
  template <int N, class Read>
  __device__ Values<N> blend(const Read& read) const {
    Values<N> sums{};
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
};

// Not inlined, so that this rare path does not add to the kernels' register use.
template <int K, int D, class T>
__device__ __noinline__ void resample_nans(const Problem<T>& p, int image, int point, int begin,
                                           int end) {
#pragma unroll 1
  for (int channel = begin; channel < end; ++channel) {
    resample_if_nan<K, D>(p, image, channel, point);
  }
}

}  // namespace opgraft::grid_sample
