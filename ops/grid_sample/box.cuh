// The box of pixels that a block's windows cover, and its copy in shared memory.
#pragma once

#include "window.cuh"

namespace opgraft::grid_sample {

// One pixel of several planes, so that one load from shared memory serves them all.
template <class T>
inline constexpr int kTexelChannels = 8 / sizeof(T);
template <class T>
using Texel = Pack<T, kTexelChannels<T>>;

__device__ inline int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0U, value);
#else
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) {
    value = ::min(value, __shfl_xor_sync(~0U, value, lanes));
  }
  return value;
#endif
}

// Gives every thread the block's minimum of each value.
template <int Count>
__device__ void block_min(int (&values)[Count]) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ int of_warp[Count][kWarps];
  for (int i = 0; i < Count; ++i) {
    const int least = warp_min(values[i]);
    if (threadIdx.x % kWarp == 0) of_warp[i][threadIdx.x / kWarp] = least;
  }
  __syncthreads();
  for (int i = 0; i < Count; ++i) values[i] = warp_min(of_warp[i][threadIdx.x % kWarps]);
}

// Divides by multiplying. Exact while dividend * divisor < 2^31.
class SmallDivisor {
 public:
  __device__ explicit SmallDivisor(int divisor) : inverse_(0x7fffffffU / divisor + 1) {}
  __device__ int divide(int dividend) const { return __umulhi(2 * dividend, inverse_); }

 private:
  unsigned inverse_;
};

template <int D>
struct Box {
  int origin[D];
  int size[D];

  // Around the windows of the whole block, with the columns rounded out to whole `run`s (1 or 2).
  template <int K, int Count>
  __device__ Box(const Window<K, D> (&windows)[Count], int run) {
    int bounds[2 * D];  // The upper ones negated.
    for (int d = 0; d < D; ++d) {
      int low = windows[0].spans[d].first;
      int high = low;
      for (int i = 1; i < Count; ++i) {
        low = ::min(low, windows[i].spans[d].first);
        high = ::max(high, windows[i].spans[d].first);
      }
      bounds[d] = low;
      bounds[D + d] = -(high + K);
    }
    block_min(bounds);
    bounds[0] &= -run;
    bounds[D] &= -run;
    for (int d = 0; d < D; ++d) {
      origin[d] = bounds[d];
      size[d] = -bounds[D + d] - bounds[d];
    }
  }

  __device__ int first_pixel(const Axis* axes) const {
    int pixel = origin[0];
    for (int d = 1; d < D; ++d) pixel += origin[d] * axes[d].stride();
    return pixel;
  }

  __device__ int pitch() const { return (size[0] + 1 - 1) & -1; }
  __device__ int rows() const { return D == 3 ? size[1] * size[D - 1] : size[1]; }
  __device__ int volume() const { return pitch() * rows(); }
  __device__ int offset(int i, int j, int k) const { return i + pitch() * (j + size[1] * k); }

  template <int K>
  __device__ int offset(const Window<K, D>& window) const {
    return offset(window.spans[0].first - origin[0], window.spans[1].first - origin[1],
                  D == 3 ? window.spans[D - 1].first - origin[D - 1] : 0);
  }
};

// Copies a box from planes to texels, in runs of 1 or 2 pixels.
template <int D, class T>
class Stager {
 public:
  __device__ Stager(const Problem<T>& p, const Box<D>& box, int run)
      : run_(run),
        runs_(box.size[0] * box.rows() >> (run - 1)),
        by_columns_(box.size[0] >> (run - 1)),
        by_rows_(box.size[1]),
        row_gap_(p.axes[1].stride() - box.size[0]),
        slice_gap_(p.axes[2].stride() - box.size[1] * p.axes[1].stride()),
        pad_(box.pitch() - box.size[0]),
        plane_(p.pixels) {}

  // `corner` is the box's first pixel in the first of `channels` planes.
  __device__ void copy(const T* corner, int channels, Texel<T>* texels) const {
    if (run_ == 2) return copy<2>(corner, channels, texels);
    return copy<1>(corner, channels, texels);
  }

 private:
  static constexpr int kChannels = kTexelChannels<T>;
  static constexpr int kInFlight = 4;  // Runs per thread: one round covers the usual box.

  template <int Run>
  __device__ void copy(const T* corner, int channels, Texel<T>* texels) const {
#pragma unroll 1
    for (int first = threadIdx.x; first < runs_; first += kInFlight * kThreads) {
      Pack<T, Run> loaded[kInFlight][kChannels];
      for (int i = 0; i < kInFlight; ++i) {
        const int run = ::min(first + i * kThreads, runs_ - 1);
        const int row = by_columns_.divide(run);
        const int slice = D == 3 ? by_rows_.divide(row) : 0;
        const T* source = advance(corner, run * Run + row * row_gap_ + slice * slice_gap_);
        for (int c = 0; c < kChannels; ++c) {
          loaded[i][c] = load<Run>(source);
          source = advance(source, c + 1 < channels ? plane_ : 0);
        }
      }
      for (int i = 0; i < kInFlight; ++i) {
        const int run = first + i * kThreads;
        Pack<Texel<T>, Run> transposed;
        for (int column = 0; column < Run; ++column) {
          for (int c = 0; c < kChannels; ++c) {
            transposed.items[column].items[c] = loaded[i][c].items[column];
          }
        }
        const int at = run * Run + (1 > 1 ? by_columns_.divide(run) * pad_ : 0);
        if (run < runs_) *reinterpret_cast<Pack<Texel<T>, Run>*>(texels + at) = transposed;
      }
    }
  }

  int run_;
  int runs_;
  SmallDivisor by_columns_;
  SmallDivisor by_rows_;
  int row_gap_;
  int slice_gap_;
  int pad_;
  int plane_;
};

}  // namespace opgraft::grid_sample
