// How the tiled kernel deals out points and channels.
#pragma once

#include <algorithm>

#include "device.cuh"
#include "problem.h"

namespace opgraft::grid_sample {

// A thread's work: channels [begin, end) of points `point + n * step`, while `n * step < room`.
struct Assignment {
  int image;
  int begin;
  int end;
  int point;
  int room;
  int corner;  // The tile's first point, which stands in for those that a thread lacks.
};

// The threads of a block form a rectangle, which repeats `Points` times along y's last axis.
template <int D, int Points>
class Tiling {
 public:
  // Tiles y as it is shaped if that keeps most threads busy, and else as a list of points.
  template <class T>
  explicit Tiling(const Problem<T>& p)
      : images_(p.images), channels_(p.channels), points_(p.points) {
    cut(p.extents[0], p.extents[1]);
    if (!is_mostly_full()) cut(kWarp, D == 2 ? divide_up(points_, kWarp) : kThreads / kWarp);
  }

  int64_t tiles() const { return int64_t{images_} * across_ * down_ * layers_; }
  int64_t blocks() const { return tiles() * shares_; }
  bool is_mostly_full() const {
    return tiles() * kThreads * Points <= int64_t{2} * images_ * points_;
  }

  void share_channels(int share) {
    share_ = share;
    shares_ = FastDivmod(divide_up(channels_, share));
  }

  __device__ int step() const { return step_; }

  __device__ Assignment assignment() const {
    int block = blockIdx.x;
    const int left = across_.divmod(block) * columns_;
    const int begin = shares_.divmod(block) * share_;
    const int top = down_.divmod(block) * rows_ * (D == 2 ? Points : 1);
    const int front = D == 2 ? 0 : layers_.divmod(block) * Points;
    const int corner = left + width_ * (top + height_ * front);

    int row = threadIdx.x;
    const int column = columns_.divmod(row);
    const int point = corner + column + width_ * row;
    const bool is_inside = row < rows_ && left + column < width_ && top + row < height_;
    const int end = begin + ::min(share_, channels_ - begin);
    return {/*image=*/block, begin, end, point, is_inside ? points_ - point : 0, corner};
  }

 private:
  void cut(int width, int height) {
    // A warp's width keeps stores whole. Narrow outputs are split evenly, so as to leave no sliver.
    const int nearest_count = std::max((width + kWarp / 2) / kWarp, 1);
    const int columns = width > 8 * kWarp ? kWarp : divide_up(width, nearest_count);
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
  FastDivmod columns_;  // Of the rectangle of threads.
  int rows_ = 0;
  int step_ = 0;
  int share_ = 0;
  // The digits of a block's index, from the lowest.
  FastDivmod across_;
  FastDivmod shares_;
  FastDivmod down_;
  FastDivmod layers_;
};

}  // namespace opgraft::grid_sample
