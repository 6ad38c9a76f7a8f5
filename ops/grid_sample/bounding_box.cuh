// The bounding box of the pixels that a block's windows cover, and its copy in shared memory.
#pragma once

#include "channel_loop.cuh"

namespace opgraft::grid_sample {

// The usual capacity of a block's shared memory.
template <class T>
inline constexpr int kBoxTexels =
    sizeof(T) == 2 ? CudaTuning::kBoxTexels16Bit : CudaTuning::kBoxTexelsFp32;

// The pixels in one 4-byte load. If the rows of x are not aligned to that, threads load one pixel
// at a time.
template <class T>
inline constexpr int kMaxLoadWidth = 4 / sizeof(T);

template <int D>
struct BoundingBox {
  int origin[D];
  int size[D];
  int pitch;  // Texels from one row of the copy to the next.

  // Encloses the windows of the whole block. Its left and right edges are rounded outwards to a
  // multiple of `load_width`, which is 1 or 2.
  template <int K, int Count>
  __device__ BoundingBox(const Window<K, D> (&windows)[Count], int load_width, int capacity) {
    int bounds[2 * D];  // The upper bounds are negated, so that one minimum finds all.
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
    bounds[0] &= -load_width;
    bounds[D] &= -load_width;
    for (int d = 0; d < D; ++d) {
      origin[d] = bounds[d];
      size[d] = -bounds[D + d] - bounds[d];
    }
    // Pad the rows against bank conflicts, if there is room.
    const int padded =
        (size[0] + (CudaTuning::kBoxPitchMultiple - 1)) & -CudaTuning::kBoxPitchMultiple;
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

// A source for `sample_channels` that copies the box from planes to texels in shared memory. It
// contains barriers, so all threads of the block must use it together.
template <int D, class T>
class BoxSource {
 public:
  __device__ BoxSource(const Problem<T>& p, int image, int channel, const BoundingBox<D>& box,
                       int load_width, Texel<T>* shared)
      : p_(p),
        box_(box),
        corner_(p.x_at(image, channel) + box.first_pixel(p.axes)),
        texels_(shared),
        load_width_(load_width),
        loads_(box.volume() >> (load_width - 1)),
        by_columns_(box.size[0] >> (load_width - 1)),
        by_rows_(box.size[1]) {}

  template <int K>
  __device__ int locate(const Window<K, D>& window) const {
    return box_.texel(window.spans[0].first - box_.origin[0],
                      window.spans[1].first - box_.origin[1],
                      D == 3 ? window.spans[D - 1].first - box_.origin[D - 1] : 0);
  }

  // In 3-D, the host chooses this kernel only if x is aligned for the widest load.
  __device__ void begin_group(int remaining) {
    if (D == 3 || load_width_ == kMaxLoadWidth<T>) {
      copy<kMaxLoadWidth<T>>(remaining);
    } else if constexpr (kMaxLoadWidth<T> > 1) {
      copy<1>(remaining);
    }
    __syncthreads();
  }

  __device__ void end_group(int /*remaining*/) { corner_ += int64_t{kTexelChannels} * p_.pixels; }

  template <int K>
  __device__ Values<kTexelChannels> blend(const Window<K, D>& window, int first,
                                          int /*remaining*/) const {
    return window.template blend<kTexelChannels>(
        [&](int i, int j, int k) { return texels_[first + box_.texel(i, j, k)]; });
  }

 private:
  static constexpr int kInFlight = CudaTuning::kBoxLoadsInFlight;

  // A block-stride loop over the box in row-major order, with `Width` pixels per load.
  template <int Width>
  __device__ void copy(int remaining) const {
    const int row_gap = p_.axes[1].stride() - box_.size[0];
    const int slice_gap = p_.axes[2].stride() - box_.size[1] * p_.axes[1].stride();
#pragma unroll 1
    for (int done = 0; done < loads_; done += kInFlight * kThreads) {
      const int first = done + threadIdx.x;
      PlanePixels<Width, T> loaded[kInFlight];
      int targets[kInFlight];
      for (int n = 0; n < kInFlight; ++n) {
        const int index = ::min(first + n * kThreads, loads_ - 1);
        const int row = by_columns_.divide(index);
        const int slice = D == 3 ? by_rows_.divide(row) : 0;
        const int pixel = index * Width + row * row_gap + slice * slice_gap;
        loaded[n] = {advance(corner_, pixel), p_.pixels, remaining};
        targets[n] = index * Width + row * (box_.pitch - box_.size[0]);
      }
      // Waits for the readers of the previous texels. Placed here, the wait overlaps the loads.
      __syncthreads();
      for (int n = 0; n < kInFlight; ++n) {
        if (first + n * kThreads < loads_) loaded[n].store_as_texels(texels_ + targets[n]);
      }
    }
  }

  const Problem<T>& p_;
  const BoundingBox<D>& box_;
  const T* corner_;  // The box's first pixel in the first of the current planes.
  Texel<T>* texels_;
  int load_width_;
  int loads_;
  SmallFastDivide by_columns_;
  SmallFastDivide by_rows_;
};

}  // namespace opgraft::grid_sample
