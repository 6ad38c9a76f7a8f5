// The two kinds of box, and their IoU.
#pragma once

#include <opgraft/math.h>

namespace opgraft::nms {

// Never fused with a sum, so that decisions at the threshold fall as torchvision's do.
OPGRAFT_HD inline float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float rounded = a * b;
  return rounded;
#endif
}

OPGRAFT_HD inline float larger(float a, float b) { return a < b ? b : a; }
OPGRAFT_HD inline float smaller(float a, float b) { return b < a ? b : a; }

struct alignas(16) Upright {
  static constexpr int kNumbers = 4;
  float left, top, right, bottom;

  Upright() = default;
  OPGRAFT_HD explicit Upright(const float* corners)
      : left(corners[0]), top(corners[1]), right(corners[2]), bottom(corners[3]) {}

  OPGRAFT_HD float area() const { return product(right - left, bottom - top); }

  OPGRAFT_HD bool may_touch(Upright other) const {
    const Upright own = *this;  // In one load, not one for each comparison.
    return own.left < other.right && other.left < own.right && own.top < other.bottom &&
           other.top < own.bottom;
  }

  OPGRAFT_HD float intersection(const Upright& other) const {
    const float width = smaller(right, other.right) - larger(left, other.left);
    const float height = smaller(bottom, other.bottom) - larger(top, other.top);
    return product(larger(0, width), larger(0, height));
  }
};

class Rotated {
 public:
  static constexpr int kNumbers = 5;

  Rotated() = default;
  // The centre, the width and the height, and the angle from the x axis towards the y axis.
  OPGRAFT_HD explicit Rotated(const float* numbers)
      : x_(numbers[0]),
        y_(numbers[1]),
        half_width_(larger(numbers[2], 0) / 2),
        half_height_(larger(numbers[3], 0) / 2),
        cos_(cosf(numbers[4])),
        sin_(sinf(numbers[4])) {}

  OPGRAFT_HD float area() const { return 4 * half_width_ * half_height_; }

  OPGRAFT_HD bool may_touch(const Rotated& other) const {
    const float reach = half_width_ + half_height_ + other.half_width_ + other.half_height_;
    return fabsf(x_ - other.x_) < reach && fabsf(y_ - other.y_) < reach;
  }

  // Clamping the other's outline into this box gives the outline of the intersection. That is
  // continuous in the corners, so edges that touch or coincide are no special case.
  OPGRAFT_HD float intersection(const Rotated& other) const {
    const Point centre = to_own_axes(other.x_ - x_, other.y_ - y_);
    const Point axis = to_own_axes(other.cos_, other.sin_);
    if (!reaches(other, centre, axis)) return 0;
    if (!other.reaches(*this, other.to_own_axes(x_ - other.x_, y_ - other.y_), axis)) return 0;

    const Point along{axis.x * other.half_width_, axis.y * other.half_width_};
    const Point across{-axis.y * other.half_height_, axis.x * other.half_height_};
    Point from{centre.x + along.x - across.x, centre.y + along.y - across.y};
    float sum = 0;
    for (int corner = 0; corner < 4; ++corner) {
      const float a = corner == 0 || corner == 3 ? 1 : -1;
      const float b = corner < 2 ? 1 : -1;
      const Point to{centre.x + a * along.x + b * across.x, centre.y + a * along.y + b * across.y};
      sum += swept(from, to);
      from = to;
    }
    return smaller(larger(sum, 0), smaller(area(), other.area()));
  }

 private:
  struct Point {
    float x, y;
  };

  OPGRAFT_HD static float clamped(float value, float bound) {
    return smaller(larger(value, -bound), bound);
  }

  OPGRAFT_HD Point to_own_axes(float x, float y) const {
    return {x * cos_ + y * sin_, y * cos_ - x * sin_};
  }

  // False if one of this box's axes separates the two.
  OPGRAFT_HD bool reaches(const Rotated& other, Point centre, Point axis) const {
    const float c = fabsf(axis.x);
    const float s = fabsf(axis.y);
    return fabsf(centre.x) < half_width_ + c * other.half_width_ + s * other.half_height_ &&
           fabsf(centre.y) < half_height_ + s * other.half_width_ + c * other.half_height_;
  }

  // The integral of x dy along the clamped edge.
  OPGRAFT_HD float swept(Point from, Point to) const {
    const float first_y = clamped(from.y, half_height_);
    const float last_y = clamped(to.y, half_height_);
    if (first_y == last_y) return 0;
    const float first_x = from.x + (to.x - from.x) * ((first_y - from.y) / (to.y - from.y));
    const float last_x = from.x + (to.x - from.x) * ((last_y - from.y) / (to.y - from.y));
    const float low = smaller(first_x, last_x);
    const float high = larger(first_x, last_x);
    const float before = larger(smaller(high, -half_width_) - low, 0);
    const float beyond = larger(high - larger(low, half_width_), 0);
    const float inside = clamped(high, half_width_) - clamped(low, half_width_);
    const float middle = (clamped(high, half_width_) + clamped(low, half_width_)) / 2;
    const float length = before + inside + beyond;
    const float mean =
        length > 0 ? (inside * middle + (beyond - before) * half_width_) / length : middle;
    return mean * (last_y - first_y);
  }

  float x_, y_, half_width_, half_height_, cos_, sin_;
};

// For a threshold of at least 0. A NaN overlaps nothing.
template <class Box>
OPGRAFT_HD bool overlap(const Box& a, const Box& b, float threshold) {
  const float common = a.intersection(b);
  return common > 0 && common / (a.area() + b.area() - common) > threshold;
}

}  // namespace opgraft::nms
