// The op's definition. docs/ops/ms_deform_attn.md gives its meaning.
#include <opgraft/opgraft.h>

#include <algorithm>
#include <numeric>

#include "problem.h"

namespace opgraft {
namespace {

template <class... Index>
using TypeCombinations =
    Types<Types<float, Index, float, float>..., Types<half, Index, half, half>...,
          Types<half, Index, float, half>..., Types<half, Index, float, float>...,
          Types<bfloat16, Index, bfloat16, bfloat16>..., Types<bfloat16, Index, float, bfloat16>...,
          Types<bfloat16, Index, float, float>...>;

struct MsDeformAttn {
  std::vector<int64_t> points;

  using dtypes = TypeCombinations<int64_t, int32_t>;
  static constexpr auto schema =
      op("opgraft::ms_deform_attn")
          .inputs("value", "spatial_shapes", "level_start_index", "sampling_locations",
                  "attention_weights")
          .outputs("y")
          .attr("points", &MsDeformAttn::points)
          .doc("Multi-scale deformable attention, as in Deformable DETR.");

  Shape shape(Rule& r, Shape value, Shape shapes, Shape starts, Shape locations,
              Shape weights) const {
    auto [n, s, m, d] = value.dims<4>();
    const Dim levels = shapes[0];
    r.require(shapes[1] == 2, "spatial_shapes must be [L, 2]");
    r.require(starts[0] == levels, "level_start_index must be [L], as spatial_shapes is [L, 2]");

    Shape expected;
    if (points.empty()) {
      r.require(weights.rank() == 5, "attention_weights must be [N, Q, M, L, P] without points");
      expected = {n, weights[1], m, levels, weights[4]};
    } else {
      const auto is_count = [](int64_t count) { return count >= 0 && count <= kMaxInt32Count; };
      r.require(points.size() <= attention::kMaxListedLevels &&
                    std::all_of(points.begin(), points.end(), is_count),
                "points must have at most 32 counts, each from 0 to 2,000,000,000");
      r.require(levels == points.size(), "points must have a count for each level");
      r.require(weights.rank() == 4, "attention_weights must be [N, Q, M, sum(points)]");
      expected = {n, weights[1], m, std::accumulate(points.begin(), points.end(), int64_t{0})};
    }
    r.require(weights == expected,
              "attention_weights must fit value's batch size and heads, and the numbers of levels "
              "and points");
    const Dim points_per_head = points.empty() ? levels * weights[4] : expected[3];
    expected.push_back(2);
    r.require(locations == expected,
              "sampling_locations must have the shape of attention_weights, plus a last axis of 2");

    r.require(max(s, 1) * max(m * d, 1) <= kMaxInt32Count,
              "one image of value must have at most 2,000,000,000 elements");
    r.require(n * weights[1] * m <= kMaxInt32Count, "N * Q * M must be at most 2,000,000,000");
    r.require(max(points_per_head, levels) <= 1'000'000,
              "a head must have at most 1,000,000 points");
    return {n, weights[1], m * d};
  }

  template <class T, class Index, class Location, class Weight, class Ctx>
  static void run(Ctx ctx, const MsDeformAttn& op, In<T, 4> value, In<Index, 2> shapes,
                  In<Index, 1> starts, In<Location> locations, In<Weight> weights, Out<T, 3> y) {
    attention::Problem<T> p{};
    p.value = value.data();
    p.spatial_shapes = shapes;
    p.level_starts = starts;
    p.locations = locations;
    p.weights = weights;
    p.y = y.data();
    p.images = int(value.size(0));
    p.pixels = int(value.size(1));
    p.heads = int(value.size(2));
    p.head_dim = int(value.size(3));
    p.queries = int(y.size(1));
    p.points = int(weights.numel() / std::max(p.items(), 1));
    p.levels = p.points == 0 ? 0 : int(shapes.size(0));
    p.points_per_level = op.points.empty() ? int(weights.size(-1)) : 0;
    std::partial_sum(op.points.begin(), op.points.end(), p.level_ends);
    if (y.numel() > 0) attention::attend(ctx, p);
  }
};

}  // namespace

OPGRAFT_REGISTER(MsDeformAttn);

}  // namespace opgraft
