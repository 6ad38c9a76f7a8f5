// Kernels that read each tap from global memory. A thread finds one point's window and applies it
// to several channels.
#pragma once

#include "window.cuh"

namespace opgraft::grid_sample {

inline constexpr int kPlanesAtOnce = 4;

template <int K, int D, class T>
__device__ Window<K, D> window_at(const Problem<T>& p, int index) {
  Point<D> point[1];
  load_points(p, {index}, point);
  return {p.axes, point[0]};
}

// For contiguous tensors whose axes are at least K long. blockIdx.y picks `share` channels.
template <int K, int D, class T>
__global__ void __launch_bounds__(kThreads)
    sample_planes(const __grid_constant__ Problem<T> p, int share) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= p.images * p.points) return;
  const auto window = window_at<K, D>(p, index);
  const int image = index / p.points;
  const int point = index % p.points;
  const int begin = blockIdx.y * share;
  const int end = begin + ::min(share, p.channels - begin);

  const T* x = p.x_at(image, begin) + window.first_pixel(p.axes);
  T* y = p.y_at(image, begin, point);
  float total = 0;
#pragma unroll 1
  for (int channel = begin; channel < end; channel += kPlanesAtOnce) {
    const auto sums = window.template blend_planes<kPlanesAtOnce>(p, x, end - channel);
    sums.scatter(y, p.points, end - channel);
    total += sums.total();
    x += int64_t{kPlanesAtOnce} * p.pixels;
    y += int64_t{kPlanesAtOnce} * p.points;
  }
  if (isnan(total)) resample_nans<K, D>(p, image, point, begin, end);
}

// For any size and layout if N is 1, and else for channels-last tensors that hold packs of N.
// The threads along x share a point and take turns at its channels.
template <int K, int D, int N, class T>
__global__ void __launch_bounds__(kThreads) sample_packs(const __grid_constant__ Problem<T> p) {
  const unsigned index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= p.images * p.points) return;
  const auto window = window_at<K, D>(p, index);
  const int image = index / p.points;
  const int point = index % p.points;
  const int first = window.first_pixel(p.axes);
  const int begin = threadIdx.x * N;
  const int step = blockDim.x * N;

  const T* x = p.x_at(image, begin);
  T* y = p.y_at(image, begin, point);
  float total = 0;
#pragma unroll 1
  for (int channel = begin; channel < p.channels; channel += step) {
    const auto sums = window.template blend<N>([&](int i, int j, int k) {
      const int pixel = first + p.axes[0].step(i) + p.axes[1].step(j) + p.axes[2].step(k);
      return load<N>(x + int64_t{pixel} * p.pixel_stride);
    });
    Pack<T, N> pack;
    for (int c = 0; c < N; ++c) pack.items[c] = sums.items[c];
    *reinterpret_cast<Pack<T, N>*>(y) = pack;
    total += sums.total();
    x += int64_t{step} * p.x_channel_stride;
    y += int64_t{step} * p.y_channel_stride;
  }
  if (!isnan(total)) return;
  for (int channel = begin; channel < p.channels; channel += step) {
    resample_nans<K, D>(p, image, point, channel, channel + N);
  }
}

}  // namespace opgraft::grid_sample
