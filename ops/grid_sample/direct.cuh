// Kernels that read each tap from global memory. A thread finds a point's window once and applies
// it to several channels.
#pragma once

#include "interleave.cuh"

namespace opgraft::grid_sample {

// Whether a row of a window is a PixelPair.
template <int K, int Channels, class T>
inline constexpr bool kLoadsPixelPairs = K == 2 && Channels == 3 && sizeof(T) == 2;

template <int K, int D, int Channels, int Points, class T>
inline constexpr int kFewChannelsBlocks =
    kLoadsPixelPairs<K, Channels, T> ? CudaTuning::kFewChannelsBlocksPerSmWithPixelPairs
    : power(K, D) * Channels * Points <= CudaTuning::kFewChannelsFewLoads
        ? CudaTuning::kFewChannelsBlocksPerSmWithFewLoads
        : CudaTuning::kFewChannelsBlocksPerSm;

// The channels of a pixel. One access moves them all if their number is a power of two.
template <class T, int Channels>
struct PixelChannels {
  static constexpr int kWidth = Channels == 3 ? 1 : Channels;
  T items[Channels];

  __device__ static PixelChannels at(const T* x) {
    PixelChannels pixel;
    for (int first = 0; first < Channels; first += kWidth) {
      const Pack<T, kWidth> pack = load<kWidth>(x + first);
      for (int c = 0; c < kWidth; ++c) pixel.items[first + c] = pack.items[c];
    }
    return pixel;
  }

  __device__ static void store(T* y, const Values<Channels>& values) {
    for (int first = 0; first < Channels; first += kWidth) {
      Pack<T, kWidth> pack;
      for (int c = 0; c < kWidth; ++c) pack.items[c] = values[first + c];
      *reinterpret_cast<Pack<T, kWidth>*>(y + first) = pack;
    }
  }
};

// Two adjacent pixels of three 16-bit channels. Loading them as aligned words takes three or four
// loads instead of six, and the number of loads is what bounds the kernel.
template <class T>
struct PixelPair {
  PixelChannels<T, 3> pixels[2];

  // The first word may begin one element before `x`. That element is discarded.
  __device__ static PixelPair at(const T* x) {
    const unsigned skipped_bytes = reinterpret_cast<uintptr_t>(x) & 2;
    const auto* from =
        reinterpret_cast<const uint32_t*>(reinterpret_cast<const char*>(x) - skipped_bytes);
    uint32_t words[4] = {__ldg(from), __ldg(from + 1), __ldg(from + 2), 0};
    if (skipped_bytes != 0) words[3] = __ldg(reinterpret_cast<const uint16_t*>(from + 3));
    const auto word = [&](int i) {
      return __funnelshift_r(words[i], words[i + 1], 8 * skipped_bytes);
    };
    return bit_cast<PixelPair>(uint3{word(0), word(1), word(2)});
  }
};

// For images that are at least K pixels wide, and have one channel, or a few that are
// channels-last. These are too few to hide the latency of loading the grid and then x, so a thread
// takes several points.
template <int K, int D, int Channels, int Points, class T>
__global__ void __launch_bounds__(kThreads,
                                  resident_blocks(kFewChannelsBlocks<K, D, Channels, Points, T>))
    sample_few_channels(const __grid_constant__ CudaProblem<T> p) {
  using Pixel = PixelChannels<T, Channels>;
  const int count = p.images * p.points;
  const int step = blockDim.x;
  const int first = blockIdx.x * Points * step + threadIdx.x;
  PointIndex indices[Points];
  for (int n = 0; n < Points; ++n) indices[n] = p.split(::min(first + n * step, count - 1));
  pdl_wait();
  pdl_launch_dependents();
  Point<D> points[Points];
  load_points(p, indices, points);

  Values<Channels> sums[Points];
  float total = 0;
  for (int n = 0; n < Points; ++n) {
    const Window<K, D> window(p.axes, points[n]);
    const T* x =
        p.x + (int64_t{indices[n].image} * p.pixels + window.first_pixel(p.axes)) * Channels;
    const auto row = [&](int j, int k) {
      return advance(reinterpret_cast<const Pixel*>(x), p.row_step(j, k));
    };
    if constexpr (kLoadsPixelPairs<K, Channels, T>) {
      static_assert(D == 2);
      const PixelPair<T> rows[] = {PixelPair<T>::at(row(0, 0)->items),
                                   PixelPair<T>::at(row(1, 0)->items)};
      sums[n] =
          window.template blend<Channels>([&](int i, int j, int) { return rows[j].pixels[i]; });
    } else {
      sums[n] = window.template blend<Channels>(
          [&](int i, int j, int k) { return Pixel::at(row(j, k)[i].items); });
    }
    total += sums[n].total();
  }
  T* y = p.y + int64_t{first} * Channels;
  for (int n = 0; n < Points; ++n) {
    if (first + n * step < count) Pixel::store(y + n * step * Channels, sums[n]);
  }
  if (!isnan(total)) return;
  for (int n = 0; n < Points && first + n * step < count; ++n) {
    const PointIndex at = p.split(first + n * step);
    resample_nans<K, D>(p, at.image, at.point, 0, Channels);
  }
}

// For contiguous tensors that are at least K pixels wide. blockIdx.y selects a range of
// `block_channels` channels.
template <int K, int D, class T>
__global__ void __launch_bounds__(kThreads)
    sample_planes(const __grid_constant__ CudaProblem<T> p, int block_channels,
                  Interleaved<T> interleaved) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  const int last = p.images * p.points - 1;
  const auto [image, point] = p.split(::min(index, last));
  interleaved.wait_for_inputs();
  const Point<D> mine = load_point<D>(p, {image, point});
  Point<D> neighbour;
  for (int d = 0; d < D; ++d) neighbour.distance[d] = __shfl_xor_sync(~0U, mine.distance[d], 1);
  const bool scattered = are_scattered(p.axes, mine, neighbour);
  if (index > last) return;

  const Window<K, D> window[] = {{p.axes, mine}};
  const int begin = blockIdx.y * block_channels;
  const int channels = ::min(block_channels, p.channels - begin);
  T* y = p.y_at(image, begin, point);
  const bool has_nan =
      scattered && interleaved.wait()
          ? sample_channels(p, TexelSource<T>(p, image, begin, interleaved), {mine}, window,
                            channels, y)
          : sample_channels(p, PlaneSource<T>(p, image, begin), {mine}, window, channels, y);
  if (has_nan) resample_nans<K, D>(p, image, point, begin, begin + channels);
  interleaved.join();
}

// Loads N channels: in one access if `kVectorized`, and otherwise one by one, up to the `remaining`
// that exist.
template <int N, bool kVectorized, class T>
__device__ Pack<T, N> load_channels(const T* x, int remaining) {
  if constexpr (kVectorized) return load<N>(x);
  Pack<T, N> pack{};
  for (int c = 0; c < N; ++c) {
    if (c == 0 || c < remaining) pack.items[c] = load<1>(x + c).items[0];
  }
  return pack;
}

// With N = 1, this is the generic kernel for any size and layout. Otherwise the tensors are
// channels-last, and with `kVectorized` their pixels consist of aligned packs of N channels. The
// threads along threadIdx.x share a point and stride over its channels.
template <int K, int D, int N, bool kVectorized, class T>
__global__ void __launch_bounds__(kThreads) sample_packs(const __grid_constant__ CudaProblem<T> p) {
  const int index = blockIdx.x * blockDim.y + threadIdx.y;
  if (index >= p.images * p.points) return;
  const auto [image, point] = p.split(index);
  pdl_wait();
  pdl_launch_dependents();
  const Window<K, D> window(p.axes, load_point<D>(p, {image, point}));
  const int first = window.first_pixel(p.axes);
  const int begin = threadIdx.x * N;
  const int step = blockDim.x * N;

  const T* x = p.x_at(image, begin);
  T* y = p.y_at(image, begin, point);
  float total = 0;
#pragma unroll 1
  for (int channel = begin; channel < p.channels; channel += step) {
    const auto sums = window.template blend<N>([&](int i, int j, int k) {
      const int pixel = first + p.axes[0].step(i) + p.row_step(j, k);
      return load_channels<N, kVectorized>(x + int64_t{pixel} * p.pixel_stride,
                                           p.channels - channel);
    });
    Pack<T, N> pack;
    for (int c = 0; c < N; ++c) {
      pack.items[c] = sums.items[c];
      if (!kVectorized && channel + c < p.channels) y[c] = pack.items[c];
    }
    if (kVectorized) *reinterpret_cast<Pack<T, N>*>(y) = pack;
    total += sums.total();
    x += int64_t{step} * p.x_channel_stride;
    y += int64_t{step} * p.y_channel_stride;
  }
  if (!isnan(total)) return;
  for (int channel = begin; channel < p.channels; channel += step) {
    resample_nans<K, D>(p, image, point, channel, ::min(channel + N, p.channels));
  }
}

}  // namespace opgraft::grid_sample
