// The kernel in which a thread loads all taps of its outputs at once, with no shared memory and no
// barrier. It has the shortest latency, so it suits small calls. It also suits shrinking, where
// neighbouring outputs have few inputs in common.
#include "cuda_kernels.h"
#include "cuda_stencil.cuh"

namespace opgraft::resize {
namespace {

constexpr int kThreads = CudaTuning::kPointwiseThreads;

struct PointwiseGrid {
  int threads;
  int plane_stride;  // Between the planes of one thread.
  FastDivmod per_plane, channels, width, height;
  bool is_one_wave;
};

// The taps of one output element, as offsets in its plane.
template <class S>
struct Footprint {
  Column<S::kDepth> slices;
  Column<S::kHeight> rows;
  Column<S::kWidth> columns;

  Footprint() = default;
  __device__ Footprint(const Geometry& g, const PointwiseGrid& grid, int element) {
    const int channel = grid.channels.divmod(element);
    columns = {g.width, grid.width.divmod(element), channel, g.channels};
    rows = {g.height, grid.height.divmod(element), 0, g.in_row()};
    slices = {g.depth, element, 0, g.in_slice()};
  }

  // `load(offset)` returns Values.
  template <class Load>
  __device__ auto blend(const Load& load) const {
    return weighted_sum(slices.weights, [&](int k) {
      return weighted_sum(rows.weights, [&](int j) {
        return weighted_sum(columns.weights, [&](int i) {
          return load(slices.offsets[k] + rows.offsets[j] + columns.offsets[i]);
        });
      });
    });
  }
};

// A thread computes kLength consecutive elements, at the same place in each of kPlanes planes.
template <class T, class S, int kLength, int kPlanes>
__global__ void __launch_bounds__(kThreads)
    pointwise_kernel(Geometry g, PointwiseGrid grid, const T* __restrict__ x, T* __restrict__ y) {
  int first_plane = blockIdx.x * kThreads + threadIdx.x;
  if (first_plane >= grid.threads) return;
  const int element = grid.per_plane.divmod(first_plane) * kLength;
  Footprint<S> footprints[kLength];
#pragma unroll
  for (int i = 0; i < kLength; ++i) footprints[i] = {g, grid, element + i};

  pdl_wait();
  if (grid.is_one_wave) pdl_launch_dependents();
  Pack<T, kLength> results[kPlanes];
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const T* from = x + ::min(first_plane + p * grid.plane_stride, g.planes - 1) * g.in_plane();
    const auto load = [&](int offset) { return Values<1>{{*advance(from, offset)}}; };
#pragma unroll
    for (int i = 0; i < kLength; ++i) results[p].items[i] = footprints[i].blend(load)[0];
  }
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) {
    const int plane = first_plane + p * grid.plane_stride;
    if (plane >= g.planes) break;
    *reinterpret_cast<Pack<T, kLength>*>(y + (plane * g.out_plane() + element)) = results[p];
  }
}

// For a single plane, such as one channels-last image. A thread computes kCount elements that are a
// block apart, so the plane may have any length.
template <class T, class S, int kCount>
__global__ void __launch_bounds__(kThreads)
    pointwise_plane_kernel(Geometry g, PointwiseGrid grid, const T* __restrict__ x,
                           T* __restrict__ y) {
  const int first = blockIdx.x * kCount * kThreads + threadIdx.x;
  const int remaining = g.out_plane() - first;
  if (remaining <= 0) return;
  Footprint<S> footprints[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    footprints[i] = {g, grid, first + ::min(i * kThreads, remaining - 1)};
  }

  pdl_wait();
  if (grid.is_one_wave) pdl_launch_dependents();
  const auto load = [&](int offset) { return Values<1>{{*advance(x, offset)}}; };
  Values<kCount> results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) results[i] = footprints[i].blend(load)[0];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i * kThreads < remaining) y[first + i * kThreads] = T(results[i]);
  }
}

// For channels-last tensors in which each tap is a whole pack.
template <class T, class S>
__global__ void __launch_bounds__(kThreads)
    pointwise_pack_kernel(Geometry g, PointwiseGrid grid, const T* __restrict__ x,
                          T* __restrict__ y) {
  const int pack = blockIdx.x * kThreads + threadIdx.x;
  if (pack >= grid.threads) return;
  int plane = pack;
  const Footprint<S> footprint(g, grid, grid.per_plane.divmod(plane) * kPack<T>);
  x += plane * g.in_plane();
  pdl_wait();
  if (grid.is_one_wave) pdl_launch_dependents();
  store_pack(y + pack * kPack<T>,
             footprint.blend([&](int offset) { return widen<T>(load_pack(advance(x, offset))); }));
}

template <class T, class Kernel>
void launch(const Cuda& ctx, const Geometry& g, Kernel kernel, int length, int planes, const T* x,
            T* y) {
  const int per_plane = divide_up(g.out_plane(), length);
  const int plane_stride = divide_up(g.planes, planes);
  const int threads = per_plane * plane_stride;
  const bool is_one_wave = threads <= CudaTuning::kMaxEarlyThreadsPerSm * multiprocessors();
  const PointwiseGrid grid{threads,     plane_stride, per_plane,  g.channels,
                           g.width.out, g.height.out, is_one_wave};
  ctx.launch({divide_up(grid.threads, kThreads), kThreads, 0, kProgrammaticDependentLaunch}, kernel,
             g, grid, x, y);
}

template <class S, int kLength, int kPlanes, class T>
void launch_elements(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  launch(ctx, g, pointwise_kernel<T, S, kLength, kPlanes>, kLength, kPlanes, x, y);
}

// In a larger call, a thread takes more outputs, which share the arithmetic of their taps.
template <class S, class T>
void launch_unpacked(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  constexpr int kPlanes = CudaTuning::kPointwisePlanes;
  const int outputs_per_sm = g.planes * g.out_plane() / multiprocessors();
  const auto is_aligned = [&](int length) {
    return g.out_plane() % length == 0 && misalignment(y) % length == 0;
  };
  if constexpr (S::kTaps <= 4) {
    constexpr int kCount = CudaTuning::kOutputsPerThreadInOnePlane;
    if (g.planes == 1 && outputs_per_sm >= CudaTuning::kMinOutputsPerSmInOnePlane) {
      return launch(ctx, g, pointwise_plane_kernel<T, S, kCount>, kCount, 1, x, y);
    }
  } else if constexpr (S::kTaps == 8) {
    if (g.planes == 1) return launch(ctx, g, pointwise_plane_kernel<T, S, 1>, 1, 1, x, y);
  }
  if constexpr (S::kTaps <= 2) {
    constexpr int kMorePlanes = CudaTuning::kPointwisePlanesWithFewTaps;
    if (outputs_per_sm >= CudaTuning::kMinWideOutputsPerSmWithFewTaps) {
      if (is_aligned(4) && outputs_per_sm >= CudaTuning::kMinWidestOutputsPerSm) {
        return launch_elements<S, 4, kMorePlanes>(ctx, g, x, y);
      }
      if (is_aligned(2)) return launch_elements<S, 2, kMorePlanes>(ctx, g, x, y);
      return launch_elements<S, 1, kMorePlanes>(ctx, g, x, y);
    }
  } else if constexpr (S::kTaps == 4) {
    if (is_aligned(2) && outputs_per_sm >= CudaTuning::kMinWideBilinearOutputsPerSm) {
      return launch_elements<S, 2, kPlanes>(ctx, g, x, y);
    }
  }
  launch_elements<S, 1, kPlanes>(ctx, g, x, y);
}

}  // namespace

template <class T>
void launch_pointwise(const Cuda& ctx, Geometry g, const T* x, T* y) {
  g = signals_as_planes(g);
  with_stencil(g, [&](auto stencil) {
    using S = decltype(stencil);
    if (has_packed_pixels(g, x, y)) {
      return launch(ctx, g, pointwise_pack_kernel<T, S>, kPack<T>, 1, x, y);
    }
    launch_unpacked<S>(ctx, g, x, y);
  });
}

template void launch_pointwise(const Cuda&, Geometry, const float*, float*);
template void launch_pointwise(const Cuda&, Geometry, const half*, half*);
template void launch_pointwise(const Cuda&, Geometry, const bfloat16*, bfloat16*);

}  // namespace opgraft::resize
