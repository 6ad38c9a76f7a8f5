// The box of pixels that a block's windows cover, and its copy in shared memory.
#pragma once

#include "sweep.cuh"

namespace opgraft::grid_sample {

// A block's shared memory: 32 KiB in 16-bit types, and in fp32 what its limit of 48 KiB leaves.
template <class T>
inline constexpr int kBoxTexels = sizeof(T) == 2 ? 4096 : 3056;
// For a whole plane, fp32 gives up a resident block to have as many.
inline constexpr int kMostBoxTexels = 4096;

// A run is the pixels that a thread loads at once: four bytes if the rows of x are aligned to that.
template <class T>
inline constexpr int kLongestRun = 4 / sizeof(T);

template <int D>
struct Box {
  int origin[D];
  int size[D];
  int pitch;  // Texels from one row of the copy to the next.

  // Around the windows of the whole block, with the columns rounded out to whole runs of 1 or 2.
  template <int K, int Count>
  __device__ Box(const Window<K, D> (&windows)[Count], int run, int capacity) {
    int bounds[2 * D];  // The upper ones negated.
    for (int d = 0; d < D; ++d) {
      int low = windows[0].spans[d].first;
      int high = low;
      for (int n = 1; n < Count; ++n) {
        low = ::min(low, windows[n].spans[d].first);
        high = ::max(high, windows[n].spans[d].first);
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
    // If there is room, a column keeps its bank in every row: fewer conflicts for a slanted warp.
    const int padded = (size[0] + 15) & -16;
    pitch = D == 2 && volume() <= capacity && padded * rows() <= capacity ? padded : size[0];
  }

  __device__ int rows() const { return D == 3 ? size[1] * size[D - 1] : size[1]; }
  __device__ int volume() const { return size[0] * rows(); }

  __device__ int first_pixel(const Axis* axes) const {
    int pixel = origin[0];
    for (int d = 1; d < D; ++d) pixel += origin[d] * axes[d].stride();
    return pixel;
  }

  __device__ int texel(int i, int j, int k) const { return i + pitch * (j + size[1] * k); }
};

// Copies the box from planes to texels in shared memory. All threads of the block must sweep it.
template <int D, class T>
class BoxSource {
 public:
  __device__ BoxSource(const Problem<T>& p, int image, int channel, const Box<D>& box, int run,
                       Texel<T>* shared)
      : p_(p),
        box_(box),
        corner_(p.x_at(image, channel) + box.first_pixel(p.axes)),
        texels_(shared),
        run_(run),
        runs_(box.volume() >> (run - 1)),
        by_columns_(box.size[0] >> (run - 1)),
        by_rows_(box.size[1]) {}

  template <int K>
  __device__ int locate(const Window<K, D>& window) const {
    return box_.texel(window.spans[0].first - box_.origin[0],
                      window.spans[1].first - box_.origin[1],
                      D == 3 ? window.spans[D - 1].first - box_.origin[D - 1] : 0);
  }

  // In three dimensions, only x that holds the longest runs is ever staged.
  __device__ void open(int left) {
    if (D == 3 || run_ == kLongestRun<T>) {
      copy<kLongestRun<T>>(left);
    } else if constexpr (kLongestRun<T> > 1) {
      copy<1>(left);
    }
    __syncthreads();
  }

  __device__ void close(int /*left*/) { corner_ += int64_t{kTexelChannels} * p_.pixels; }

  template <int K>
  __device__ Values<kTexelChannels> blend(const Window<K, D>& window, int first,
                                          int /*left*/) const {
    return window.template blend<kTexelChannels>(
        [&](int i, int j, int k) { return texels_[first + box_.texel(i, j, k)]; });
  }

 private:
  static constexpr int kInFlight = 4;  // Runs per thread. More would cost occupancy.

  // The threads take turns at the box's runs, row after row.
  template <int Run>
  __device__ void copy(int left) const {
    const int row_gap = p_.axes[1].stride() - box_.size[0];
    const int slice_gap = p_.axes[2].stride() - box_.size[1] * p_.axes[1].stride();
#pragma unroll 1
    for (int done = 0; done < runs_; done += kInFlight * kThreads) {
      const int first = done + threadIdx.x;
      Runs<Run, T> loaded[kInFlight];
      int places[kInFlight];
      for (int n = 0; n < kInFlight; ++n) {
        const int run = ::min(first + n * kThreads, runs_ - 1);
        const int row = by_columns_.divide(run);
        const int slice = D == 3 ? by_rows_.divide(row) : 0;
        const int pixel = run * Run + row * row_gap + slice * slice_gap;
        loaded[n] = {advance(corner_, pixel), p_.pixels, left};
        places[n] = run * Run + row * (box_.pitch - box_.size[0]);
      }
      __syncthreads();  // For the readers of the old texels. This late, it overlaps the loads.
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * kThreads < runs_) loaded[n].store_as_texels(texels_ + places[n]);
      }
    }
  }

  const Problem<T>& p_;
  const Box<D>& box_;
  const T* corner_;  // The box's first pixel in the first of the current planes.
  Texel<T>* texels_;
  int run_;
  int runs_;
  SmallDivisor by_columns_;
  SmallDivisor by_rows_;
};

}  // namespace opgraft::grid_sample
