// A pre-pass for grids of scattered points. Reading planes, each row of each window costs one
// 32-byte sector of the L2 cache per channel. Reading a copy of x in texels, it costs one sector
// per four channels. The host cannot see the grid, so this kernel samples it, and exits at once if
// its points are close together.
#pragma once

#include "channel_loop.cuh"

namespace opgraft::grid_sample {

// The copy of x in the workspace. Both pointers are null if the call has no workspace.
template <class T>
struct Interleaved {
  bool* is_filled = nullptr;
  Texel<T>* texels = nullptr;  // [image][group of channels][pixel]

  // The sampling kernel calls this first. Without a pre-pass, the previous kernel in the stream may
  // still be writing the inputs.
  __device__ void wait_for_inputs() const {
    if (is_filled != nullptr) return;
    pdl_wait();
    pdl_launch_dependents();
  }

  // Waits for the pre-pass, and returns whether it made the copy. With programmatic dependent
  // launch, the sampling kernel may start before that is decided.
  __device__ bool wait() const {
    if (is_filled == nullptr) return false;
    pdl_wait();
    return __ldcg(reinterpret_cast<const uint8_t*>(is_filled)) != 0;
  }

  // The sampling kernel calls this last, so that it cannot finish before the pre-pass has.
  __device__ void join() const {
    if (blockIdx.x == 0) wait();
  }
};

// A source for `sample_channels` that reads the copy.
template <class T>
class TexelSource {
 public:
  __device__ TexelSource(const Problem<T>& p, int image, int channel, const Interleaved<T>& copy)
      : p_(p), texels_(copy.texels) {
    const int group = image * divide_up(p.channels, kTexelChannels) + channel / kTexelChannels;
    texels_ += group * p.pixels;
  }

  template <int K, int D>
  __device__ int locate(const Window<K, D>& window) const {
    return window.first_pixel(p_.axes);
  }

  __device__ void begin_group(int /*remaining*/) {}
  __device__ void end_group(int /*remaining*/) { texels_ += p_.pixels; }

  template <int K, int D>
  __device__ Values<kTexelChannels> blend(const Window<K, D>& window, int first,
                                          int /*remaining*/) const {
    return window.template blend<kTexelChannels>(
        [&](int i, int j, int k) { return advance(texels_, first + p_.row_step(j, k))[i]; });
  }

 private:
  const Problem<T>& p_;
  const Texel<T>* texels_;
};

// Whether `a` is far from `b` in most lanes of the warp.
template <int D>
__device__ bool are_scattered(const Axis* axes, const Point<D>& a, const Point<D>& b) {
  float gap = 0;
  for (int d = 0; d < D; ++d) gap += fabsf(a.distance[d] - b.distance[d]) * axes[d].scale();
  return __popc(__ballot_sync(~0U, gap > CommonTuning::kScatteredDistance)) > kWarp / 2;
}

template <int D, class T>
__global__ void __launch_bounds__(kThreads)
    interleave_if_scattered(const __grid_constant__ CudaProblem<T> p, Interleaved<T> copy,
                            FastDivmod pixels, FastDivmod groups) {
  pdl_wait();  // Comes first, since the sampling kernel reads the inputs without waiting.
  pdl_launch_dependents();
  // Every warp looks at the same 32 pairs of consecutive points, so all agree.
  const int last = p.images * p.points - 1;
  const int probe = last / kWarp * (threadIdx.x % kWarp);
  Point<D> pair[2];
  load_points(p, {p.split(probe), p.split(::min(probe + 1, last))}, pair);
  const bool scattered = are_scattered(p.axes, pair[0], pair[1]);
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread == 0) *copy.is_filled = scattered;
  if (!scattered) return;

  constexpr int kInFlight = CudaTuning::kInterleaveLoadsInFlight;
  const int count = p.images * groups * p.pixels;
  const int threads = gridDim.x * kThreads;
  for (int first = thread; first < count; first += kInFlight * threads) {
    PlanePixels<1, T> loaded[kInFlight];
    for (int n = 0; n < kInFlight; ++n) {
      int rest = ::min(first + n * threads, count - 1);
      const int pixel = pixels.divmod(rest);
      const int channel = groups.divmod(rest) * kTexelChannels;
      loaded[n] = {p.x_at(rest, channel) + pixel, p.pixels, p.channels - channel};
    }
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * threads < count) loaded[n].store_as_texels(copy.texels + first + n * threads);
    }
  }
}

}  // namespace opgraft::grid_sample
