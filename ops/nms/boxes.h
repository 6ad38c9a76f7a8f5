// Axis-aligned and rotated boxes, and their IoU.
#pragma once

#include <opgraft/math.h>

namespace opgraft::nms {

// Never fused with a sum, so that decisions at the threshold fall as torchvision's do.
OPGRAFT_HD inline float unfused_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  const volatile float rounded = a * b;
  return rounded;
#endif
}

OPGRAFT_HD inline float larger(float a, float b) { return a < b ? b : a; }
OPGRAFT_HD inline float smaller(float a, float b) { return b < a ? b : a; }

struct alignas(16) AxisAligned {
  static constexpr int kBoxSize = 4;
  float left, top, right, bottom;

  AxisAligned() = default;
  OPGRAFT_HD explicit AxisAligned(const float* corners)
      : left(corners[0]), top(corners[1]), right(corners[2]), bottom(corners[3]) {}

  OPGRAFT_HD float area() const { return unfused_product(right - left, bottom - top); }

  OPGRAFT_HD bool may_touch(AxisAligned other) const {
    const AxisAligned own = *this;  // One 16-byte load, not one load per comparison.
    return own.left < other.right && other.left < own.right && own.top < other.bottom &&
           other.top < own.bottom;
  }

  OPGRAFT_HD float intersection(const AxisAligned& other) const {
    const float width = smaller(right, other.right) - larger(left, other.left);
    const float height = smaller(bottom, other.bottom) - larger(top, other.top);
    return unfused_product(larger(0, width), larger(0, height));
  }
};

class Rotated {
 public:
  static constexpr int kBoxSize = 5;

  Rotated() = default;
  // The centre, the width and the height, and the angle from the x axis towards the y axis.
  OPGRAFT_HD explicit Rotated(const float* box)
      : x_(box[0]),
        y_(box[1]),
        half_width_(larger(box[2], 0) / 2),
        half_height_(larger(box[3], 0) / 2),
        cos_(cosf(box[4])),
        sin_(sinf(box[4])) {}

  OPGRAFT_HD float area() const { return 4 * half_width_ * half_height_; }

  OPGRAFT_HD bool may_touch(const Rotated& other) const {
    const float max_distance = half_width_ + half_height_ + other.half_width_ + other.half_height_;
    return fabsf(x_ - other.x_) < max_distance && fabsf(y_ - other.y_) < max_distance;
  }

  // Clamping each point of the other box's outline into this box gives the outline of the
  // intersection, whose area follows from Green's theorem. The result is a continuous function of
  // the corners, so edges that touch or coincide need no special case.
  OPGRAFT_HD float intersection(const Rotated& other) const {
    const Point centre = to_own_axes(other.x_ - x_, other.y_ - y_);
    const Point axis = to_own_axes(other.cos_, other.sin_);
    if (!overlaps_on_own_axes(other, centre, axis)) return 0;
    if (!other.overlaps_on_own_axes(*this, other.to_own_axes(x_ - other.x_, y_ - other.y_), axis))
      return 0;

    const Point along{axis.x * other.half_width_, axis.y * other.half_width_};
    const Point across{-axis.y * other.half_height_, axis.x * other.half_height_};
    Point from{centre.x + along.x - across.x, centre.y + along.y - across.y};
    float sum = 0;
    for (int corner = 0; corner < 4; ++corner) {
      const float a = corner == 0 || corner == 3 ? 1 : -1;
      const float b = corner < 2 ? 1 : -1;
      const Point to{centre.x + a * along.x + b * across.x, centre.y + a * along.y + b * across.y};
      sum += edge_integral(from, to);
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

  // The separating axis test: false if one of this box's two axes separates the boxes.
  OPGRAFT_HD bool overlaps_on_own_axes(const Rotated& other, Point centre, Point axis) const {
    const float c = fabsf(axis.x);
    const float s = fabsf(axis.y);
    return fabsf(centre.x) < half_width_ + c * other.half_width_ + s * other.half_height_ &&
           fabsf(centre.y) < half_height_ + s * other.half_width_ + c * other.half_height_;
  }

  // The integral of x dy along an edge that is clamped into this box.
  OPGRAFT_HD float edge_integral(Point from, Point to) const {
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

// Whether the IoU is above `threshold`, which must be at least 0. A box with a NaN overlaps
// nothing.
template <class Box>
OPGRAFT_HD bool iou_exceeds(const Box& a, const Box& b, float threshold) {
  const float common = a.intersection(b);
  return common > 0 && common / (a.area() + b.area() - common) > threshold;
}

}  // namespace opgraft::nms
