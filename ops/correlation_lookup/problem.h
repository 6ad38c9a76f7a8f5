// The arguments of one call, and the sampling that the CPU and CUDA kernels share.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/math.h>

#include <cmath>

namespace opgraft::correlation {

inline constexpr int kMaxLevels = 8;

// A window's taps on one axis. Its points are whole pixels apart, so they share one weight.
class Taps {
 public:
  OPGRAFT_HD Taps(float centre, int radius, int extent, bool align_corners) {
    if (align_corners && extent == 1 && fabsf(centre) < INFINITY) return;  // Each tap is pixel 0.
    // Beyond these limits, all taps are outside. A NaN fails the comparison, and is outside too.
    const auto lowest = float(-radius - 2);
    const auto highest = float(extent + radius + 1);
    centre = centre > lowest ? fminf(centre, highest) : lowest;
    const float below = floorf(centre);
    first_ = int(below) - radius;
    step_ = 1;
    weight_of_next_ = centre - below;
  }

  OPGRAFT_HD int operator[](int index) const { return first_ + index * step_; }

  OPGRAFT_HD float blend(float own, float next) const {
    return step_ == 0 ? own : (1 - weight_of_next_) * own + weight_of_next_ * next;
  }

 private:
  int first_ = 0;
  int step_ = 0;
  float weight_of_next_ = 0;
};

// The square of pixels around one position, in its plane of one level. It is one row and one column
// larger than the square of points, each of which lies between four of them.
template <class T>
struct Window {
  const T* plane;
  int height;
  int width;
  Taps across;
  Taps down;

  OPGRAFT_HD T operator()(int row, int column) const {
    const int y = down[row];
    const int x = across[column];
    const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;
    return is_inside ? plane[int64_t{y} * width + x] : T{};
  }
};

// One level of the pyramid: a plane for each position.
template <class T>
struct Level {
  const T* planes;
  int height;
  int width;
};

template <class T, class Coordinate>
struct Problem {
  const Coordinate* centres;
  T* y;
  int64_t positions;  // Of all images.
  int64_t pixels;     // The positions of one image.
  int radius;
  bool align_corners;
  int num_levels;
  Level<T> levels[kMaxLevels];

  OPGRAFT_HD int side() const { return 2 * radius + 1; }
  OPGRAFT_HD int area() const { return side() * side(); }

  OPGRAFT_HD Window<T> window(int64_t position, int level) const {
    const auto [planes, height, width] = levels[level];
    const float scale = 1.0F / float(1 << level);
    return {planes + position * height * width, height, width,
            Taps(scale * float(centres[2 * position]), radius, width, align_corners),
            Taps(scale * float(centres[2 * position + 1]), radius, height, align_corners)};
  }

  // The address in y of a window's first point.
  OPGRAFT_HD T* output(int64_t position, int level) const {
    return y + (position / pixels * num_levels + level) * area() * pixels + position % pixels;
  }

  // Samples one window straight into y. Neighbouring tasks take neighbouring positions.
  OPGRAFT_HD void operator()(int64_t task) const {
    const auto level = int(task / positions);
    const Window<T> at = window(task % positions, level);
    T* point = output(task % positions, level);
    for (int column = 0; column < side(); ++column) {
      float above = at.across.blend(at(0, column), at(0, column + 1));
      for (int row = 1; row <= side(); ++row, point += pixels) {
        const float below = at.across.blend(at(row, column), at(row, column + 1));
        *point = T(at.down.blend(above, below));
        above = below;
      }
    }
  }
};

template <class T, class Coordinate>
void look_up(const Cpu& ctx, const Problem<T, Coordinate>& p) {
  ctx.for_each(p.positions * p.num_levels, p);
}

template <class T, class Coordinate>
void look_up(const Cuda& ctx, const Problem<T, Coordinate>& p);

}  // namespace opgraft::correlation
