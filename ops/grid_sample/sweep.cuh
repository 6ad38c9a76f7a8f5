// The loop over channels of contiguous tensors, and the plainest of the sources that it reads from.
//
// A source holds one texel's worth of channels at a time, while `left` channels remain:
//   locate(window)               where the window starts, the same for all channels
//   open(left)                   makes the current channels readable
//   blend(window, first, left)   their weighted sums
//   close(left)                  moves on to the next ones
#pragma once

#include "window.cuh"

namespace opgraft::grid_sample {

// One pixel of several planes.
template <class T>
using Texel = Pack<T, kTexelChannels>;

// Writes a thread's points to `y[n * step]`, while `n * step < room`. Returns whether
// there may be a NaN among the results. `Channels` is `channels` if that is known, or 0.
template <int Channels = 0, class T, class Source, int K, int D, int Count>
__device__ bool sweep(const Problem<T>& p, Source source, const Window<K, D> (&windows)[Count],
                      int channels, T* y, int step = 0, int room = 1) {
  int firsts[Count];
  for (int n = 0; n < Count; ++n) firsts[n] = source.locate(windows[n]);
  float total = 0;
#pragma unroll 1
  for (int left = Channels > 0 ? Channels : channels; left > 0; left -= kTexelChannels) {
    source.open(left);
#pragma unroll
    for (int n = 0; n < Count; ++n) {
      const Values<kTexelChannels> sums = source.blend(windows[n], firsts[n], left);
      const int wanted = n * step < room ? left : 0;
      T* output = advance(y, n * step);
      for (int c = 0; c < kTexelChannels; ++c, output = advance(output, p.points)) {
        if (c < wanted) *output = sums.items[c];
        if (Channels == 0 || c < Channels) total += sums.items[c];
      }
    }
    source.close(left);
    y += int64_t{kTexelChannels} * p.points;
  }
  return isnan(total);
}

// x itself, if it is at least K wide.
template <class T>
class PlaneSource {
 public:
  __device__ PlaneSource(const Problem<T>& p, int image, int channel)
      : p_(p), planes_(p.x_at(image, channel)) {}

  template <int K, int D>
  __device__ int locate(const Window<K, D>& window) const {
    return window.first_pixel(p_.axes);
  }

  __device__ void open(int /*left*/) {}
  __device__ void close(int /*left*/) { planes_ += int64_t{kTexelChannels} * p_.pixels; }

  // Plane by plane: with scattered points, a cache line survives only a few loads.
  template <int K, int D>
  __device__ Values<kTexelChannels> blend(const Window<K, D>& window, int first, int left) const {
    Values<kTexelChannels> sums;
    const T* plane = advance(planes_, first);
#pragma unroll
    for (int c = 0; c < kTexelChannels; ++c, plane = advance(plane, p_.pixels)) {
      const auto read = [&](int i, int j, int k) {
        return c == 0 || c < left ? load<1>(advance(plane, p_.row_step(j, k)) + i) : Pack<T, 1>{};
      };
      sums.items[c] = window.template blend<1>(read).items[0];
    }
    return sums;
  }

 private:
  const Problem<T>& p_;
  const T* planes_;
};

// `Run` neighbouring pixels of each of a texel's planes, on their way to a source of texels.
template <int Run, class T>
struct Runs {
  Pack<T, Run> of_plane[kTexelChannels];

  Runs() = default;
  // The planes lie `stride` apart. Past `count` of them, the last repeats.
  __device__ Runs(const T* source, int stride, int count) {
    for (int c = 0; c < kTexelChannels; ++c) {
      // Not through `load`, which the compiler would move past a barrier to save registers.
      of_plane[c] = *reinterpret_cast<const Pack<T, Run>*>(source);
      source = advance(source, c + 1 < count ? stride : 0);
    }
  }

  __device__ void store_as_texels(Texel<T>* destination) const {
    Pack<Texel<T>, Run> texels;
    for (int i = 0; i < Run; ++i) {
      for (int c = 0; c < kTexelChannels; ++c) texels.items[i].items[c] = of_plane[c].items[i];
    }
    *reinterpret_cast<Pack<Texel<T>, Run>*>(destination) = texels;
  }
};

}  // namespace opgraft::grid_sample
