// How the tiled kernel assigns points and channels to blocks and threads.
#pragma once

#include <algorithm>

#include "device.cuh"
#include "problem.h"

namespace opgraft::grid_sample {

// A thread's work. It samples the channels [begin, end) of the points `point + n * step`, for as
// long as `n * step < limit`.
struct Assignment {
  int image;
  int begin;
  int end;
  int point;
  int limit;
  // The tile's first point. A thread uses it in place of points that are out of range.
  int corner;
};

// The threads of a block form a rectangle, which repeats `Points` times along y's last axis.
template <int D, int Points>
class Tiling {
 public:
  // Tiles y in its own shape if that keeps most threads busy. Otherwise treats it as a flat list of
  // points.
  template <class T>
  explicit Tiling(const Problem<T>& p)
      : images_(p.images), channels_(p.channels), points_(p.points) {
    set_shape(p.extents[0], p.extents[1]);
    if (!is_mostly_full()) set_shape(kWarp, D == 2 ? divide_up(points_, kWarp) : kThreads / kWarp);
  }

  int64_t tiles() const { return int64_t{images_} * across_ * down_ * layers_; }
  int64_t blocks() const { return tiles() * channel_splits_; }
  bool is_mostly_full() const {
    return tiles() * kThreads * Points <= CudaTuning::kMaxTileSlotsPerPoint * images_ * points_;
  }

  void set_channels_per_block(int block_channels) {
    block_channels_ = block_channels;
    channel_splits_ = FastDivmod(divide_up(channels_, block_channels));
  }

  __device__ int step() const { return step_; }

  __device__ Assignment assignment() const {
    int block = blockIdx.x;
    const int left = across_.divmod(block) * columns_;
    const int begin = channel_splits_.divmod(block) * block_channels_;
    const int top = down_.divmod(block) * rows_ * (D == 2 ? Points : 1);
    const int front = D == 2 ? 0 : layers_.divmod(block) * Points;
    const int corner = left + width_ * (top + height_ * front);

    int row = threadIdx.x;
    const int column = columns_.divmod(row);
    const int point = corner + column + width_ * row;
    const bool is_inside = row < rows_ && left + column < width_ && top + row < height_;
    const int end = begin + ::min(block_channels_, channels_ - begin);
    return {/*image=*/block, begin, end, point, is_inside ? points_ - point : 0, corner};
  }

 private:
  void set_shape(int width, int height) {
    const int nearest_count = std::max((width + kWarp / 2) / kWarp, 1);
    const int columns =
        width > CudaTuning::kMaxEvenlySplitWidth ? kWarp : divide_up(width, nearest_count);
    width_ = width;
    height_ = height;
    columns_ = FastDivmod(columns);
    rows_ = std::min(kThreads / columns, height);
    step_ = width * (D == 2 ? rows_ : height);
    across_ = FastDivmod(divide_up(width, columns));
    down_ = FastDivmod(divide_up(height, rows_ * (D == 2 ? Points : 1)));
    layers_ = FastDivmod(D == 2 ? 1 : divide_up(divide_up(points_, step_), Points));
  }

  int images_;
  int channels_;
  int points_;
  int width_ = 0;
  int height_ = 0;
  FastDivmod columns_;  // The width of the rectangle of threads.
  int rows_ = 0;
  int step_ = 0;
  int block_channels_ = 0;
  // The extents into which blockIdx.x is split, innermost first.
  FastDivmod across_;
  FastDivmod channel_splits_;
  FastDivmod down_;
  FastDivmod layers_;
};

}  // namespace opgraft::grid_sample
