// The op's definition. docs/ops/correlation_lookup.md gives its meaning.
#include <opgraft/opgraft.h>

#include "problem.h"

namespace opgraft::correlation {
namespace {

constexpr int64_t kMaxRadius = 64;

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
      r.require(min(height, width) >= 1 && max(height, width) <= kMaxSampledExtent,
                "a volume's planes must have extents of 1 to 16,000,000");
    }
    const int64_t side = 2 * radius + 1;
    return {n, int64_t(volumes.size()) * side * side, h, w};
  }

  template <class T, class Coordinate, class Ctx>
  static void run(Ctx ctx, const CorrelationLookup& op, In<Coordinate, 4> positions,
                  const std::vector<In<T, 4>>& volumes, Out<T, 4> y) {
    if (y.numel() == 0) return;
    Problem<T, Coordinate> p{};
    p.centres = positions.data();
    p.y = y.data();
    p.pixels = y.size(2) * y.size(3);
    p.positions = y.size(0) * p.pixels;
    p.radius = int(op.radius);
    p.align_corners = op.align_corners;
    for (const In<T, 4>& volume : volumes) {
      p.levels[p.num_levels++] = {volume.data(), int(volume.size(2)), int(volume.size(3))};
    }
    look_up(ctx, p);
  }
};

}  // namespace

OPGRAFT_REGISTER(CorrelationLookup);

}  // namespace opgraft::correlation
