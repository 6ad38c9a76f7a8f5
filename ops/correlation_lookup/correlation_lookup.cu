// RAFT's lookup in all levels of its correlation pyramid. See docs/ops/correlation_lookup.md.
#include <opgraft/opgraft.h>

#include <cmath>
#include <type_traits>

namespace opgraft::correlation {

inline constexpr int kMaxLevels = 8;
inline constexpr int64_t kMaxRadius = 64;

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

// One level of the pyramid: a plane for each position.
template <class T>
struct Level {
  const T* planes;
  int height;
  int width;

  OPGRAFT_HD float at(int64_t plane, int row, int column) const {
    const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
    return is_inside ? float(planes[(plane * height + row) * width + column]) : 0;
  }
};

template <class T>
struct Pyramid {
  Level<T> levels[kMaxLevels];
};

struct CorrelationLookup {
  int64_t radius = 4;
  bool align_corners = false;

  using dtypes = FloatsWithCoordinates;
  static constexpr auto schema =
      op("opgraft::correlation_lookup")
          .inputs("positions", "volumes")
          .outputs("y")
          .attr("radius", &CorrelationLookup::radius)
          .attr("align_corners", &CorrelationLookup::align_corners)
          .doc("Samples a window from each level of a correlation pyramid, as RAFT.");

  Shape shape(Rule& r, Shape positions, const Shapes& volumes) const {
    auto [n, h, w, axes] = positions.dims<4>();
    r.require(radius >= 0 && radius <= kMaxRadius, "radius must be 0 to 64");
    r.require(volumes.size() <= kMaxLevels, "there must be at most 8 volumes");
    r.require(axes == 2, "positions must be [N, H, W, 2]");
    for (const Shape& volume : volumes) {
      auto [planes, channels, height, width] = volume.dims<4>();
      r.require(planes == n * h * w && channels == 1, "each volume must be [N * H * W, 1, h, w]");
      r.require(max(height, width) <= kMaxSampledExtent,
                "a volume's planes must have extents of at most 16,000,000");
    }
    const int64_t side = 2 * radius + 1;
    return {n, int64_t(volumes.size()) * side * side, h, w};
  }

  template <class T, class Coordinate, class Ctx>
  static void run(Ctx ctx, const CorrelationLookup& op, In<Coordinate, 4> positions,
                  const std::vector<In<T, 4>>& volumes, Out<T, 4> y) {
    Pyramid<T> pyramid{};
    const int levels = int(volumes.size());
    for (int i = 0; i < levels; ++i) {
      pyramid.levels[i] = {volumes[i].data(), int(volumes[i].size(2)), int(volumes[i].size(3))};
    }
    const int radius = int(op.radius);
    const bool is_aligned = op.align_corners;
    const int side = 2 * radius + 1;
    const int64_t pixels = y.size(2) * y.size(3);

    // A GPU needs many threads, so each takes one row of a window. A CPU takes the whole window,
    // while that is in its cache. Neighbouring tasks write neighbouring pixels of y.
    const int tasks_per_window = std::is_same_v<Ctx, Cpu> ? 1 : side;
    ctx.for_each(y.numel() / side / side * tasks_per_window, [=] OPGRAFT_HD(int64_t task) {
      const int64_t pixel = task % pixels;
      const int first_row = int(task / pixels % tasks_per_window);
      const int64_t window = task / pixels / tasks_per_window;  // image * levels + level
      const int index = int(window % levels);
      const int64_t plane = window / levels * pixels + pixel;

      const Level<T> level = pyramid.levels[index];
      const float scale = 1.0F / float(1 << index);
      const Taps across(scale * float(positions[2 * plane]), radius, level.width, is_aligned);
      const Taps down(scale * float(positions[2 * plane + 1]), radius, level.height, is_aligned);
      for (int row = first_row; row < side; row += tasks_per_window) {
        const auto between_rows = [&](int column) {
          return down.blend(level.at(plane, down[row], across[column]),
                            level.at(plane, down[row + 1], across[column]));
        };
        float left = between_rows(0);
        for (int column = 0; column < side; ++column) {
          const float right = between_rows(column + 1);
          const int64_t channel = (window * side + column) * side + row;
          y[channel * pixels + pixel] = T(across.blend(left, right));
          left = right;
        }
      }
    });
  }
};
OPGRAFT_REGISTER(CorrelationLookup);

}  // namespace opgraft::correlation
