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

// The square of points around one position, in its plane of one level.
template <class T>
struct Window {
  const T* plane;
  int height;
  int width;
  int side;
  Taps across;
  Taps down;

  // Calls `store(row, value)` for each point of a column, from the top.
  template <class Store>
  OPGRAFT_HD void sample_column(int column, const Store& store) const {
    const auto between_columns = [&](int row) {
      return across.blend(at(down[row], across[column]), at(down[row], across[column + 1]));
    };
    float above = between_columns(0);
    for (int row = 0; row < side; ++row) {
      const float below = between_columns(row + 1);
      store(row, down.blend(above, below));
      above = below;
    }
  }

  OPGRAFT_HD float at(int row, int column) const {
    const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
    return is_inside ? float(plane[int64_t{row} * width + column]) : 0;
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
  bool y_channels_last;
  int num_levels;
  Level<T> levels[kMaxLevels];

  OPGRAFT_HD int side() const { return 2 * radius + 1; }
  OPGRAFT_HD int area() const { return side() * side(); }
  OPGRAFT_HD int channels() const { return num_levels * area(); }
  OPGRAFT_HD int64_t channel_stride() const { return y_channels_last ? 1 : pixels; }

  OPGRAFT_HD Window<T> window(int64_t position, int level) const {
    const auto [planes, height, width] = levels[level];
    const float scale = 1.0F / float(1 << level);
    return {planes + position * height * width,
            height,
            width,
            side(),
            Taps(scale * float(centres[2 * position]), radius, width, align_corners),
            Taps(scale * float(centres[2 * position + 1]), radius, height, align_corners)};
  }

  // The address in y of a window's first point.
  OPGRAFT_HD T* output(int64_t position, int level) const {
    const int first_channel = level * area();
    if (y_channels_last) return y + position * channels() + first_channel;
    return y + (position / pixels * channels() + first_channel) * pixels + position % pixels;
  }

  // Samples one window straight into y. Neighbouring tasks take neighbouring positions.
  OPGRAFT_HD void operator()(int64_t task) const {
    const auto level = int(task / positions);
    const Window<T> points = window(task % positions, level);
    T* first = output(task % positions, level);
    for (int column = 0; column < side(); ++column) {
      points.sample_column(column, [&](int row, float value) {
        first[(column * side() + row) * channel_stride()] = T(value);
      });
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
