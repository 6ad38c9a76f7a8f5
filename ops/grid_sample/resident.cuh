// The kernel for long lists of points, such as queries or the samples along rays. Those scatter, so
// each row of each window would cost a sector of the L2 cache. Instead a block copies whole planes
// to shared memory, where scattered reads are cheap. It also suits many small planes on any grid.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "window.cuh"

namespace opgraft::grid_sample {

inline constexpr int kMaxResidentThreads = CudaTuning::kMaxResidentThreads;

// A block takes some channels of one image, and a range of its points.
struct ResidentGrid {
  int channels, points;
  FastDivmod channel_blocks, point_blocks;
};

// The whole block starts to copy `count` elements. Both pointers have the same misalignment.
template <class T>
__device__ void fetch_planes(const T* from, T* to, int count) {
  const int head = ::min(-misalignment(from) & (kPack<T> - 1), count);
  const int tail = count - ((count - head) & (kPack<T> - 1));
  const int thread = threadIdx.x;
  for (int at = head + thread * kPack<T>; at < tail; at += blockDim.x * kPack<T>) {
    __pipeline_memcpy_async(to + at, from + at, sizeof(uint4));
  }
  __pipeline_commit();
  if (thread < head) to[thread] = from[thread];
  if (tail + thread < count) to[tail + thread] = from[tail + thread];
}

// For contiguous tensors that are at least K pixels wide.
template <int K, int D, class T>
__global__ void __launch_bounds__(kMaxResidentThreads)
    sample_resident_planes(const __grid_constant__ CudaProblem<T> p, ResidentGrid grid) {
  constexpr int kPoints = CudaTuning::kResidentPointsPerThread<K, D>;
  int image = blockIdx.x;
  const int first_point = grid.point_blocks.divmod(image) * grid.points;
  const int end = ::min(first_point + grid.points, p.points);
  const int begin = grid.channel_blocks.divmod(image) * grid.channels;
  const int channels = ::min(grid.channels, p.channels - begin);
  const T* x = p.x_at(image, begin);
  T* const planes = dynamic_shared<T>() + misalignment(x);
  pdl_wait();
  pdl_launch_dependents();
  fetch_planes(x, planes, channels * p.pixels);

  const int step = blockDim.x;
#pragma unroll 1
  for (int batch = first_point; batch < end; batch += kPoints * step) {
    const int first = batch + threadIdx.x;
    PointIndex indices[kPoints];
    for (int n = 0; n < kPoints; ++n) indices[n] = {image, ::min(first + n * step, end - 1)};
    Point<D> points[kPoints];
    load_points(p, indices, points);
    if (batch == first_point) {
      __pipeline_wait_prior(0);
      __syncthreads();
    }
    float total = 0;
#pragma unroll
    for (int n = 0; n < kPoints; ++n) {
      if (first + n * step >= end) break;
      const Window<K, D> window(p.axes, points[n]);
      const T* corner = planes + window.first_pixel(p.axes);
      T* y = advance(p.y_at(image, begin, 0), first + n * step);
#pragma unroll 1
      for (int c = 0; c < channels; ++c, corner += p.pixels, y = advance(y, p.points)) {
        const auto read = [&](int i, int j, int k) {
          return Pack<T, 1>{corner[p.row_step(j, k) + i]};
        };
        const float sum = window.template blend<1>(read)[0];
        *y = sum;
        total += sum;
      }
    }
    if (!isnan(total)) continue;
    for (int n = 0; n < kPoints && first + n * step < end; ++n) {
      resample_nans<K, D>(p, image, first + n * step, begin, begin + channels);
    }
  }
}

}  // namespace opgraft::grid_sample
