// The op's definition. docs/ops/bev_pool.md gives its meaning.
#include <opgraft/opgraft.h>

#include "problem.h"

namespace opgraft {
namespace {

template <class... Index>
using TypeCombinations =
    Types<Types<float, Index>..., Types<half, Index>..., Types<bfloat16, Index>...>;

struct BevPool {
  using dtypes = TypeCombinations<int32_t, int64_t>;
  static constexpr auto schema =
      op("opgraft::bev_pool")
          .inputs("depth", "features", "ranks_depth", "ranks_feat", "ranks_bev", "interval_starts",
                  "interval_lengths")
          .size_inputs("grid")
          .outputs("y")
          .doc("Sums depth-weighted features into a bird's-eye grid, as BEVDet's BEVPoolV2.");

  Shape shape(Rule& r, Shape depth, Shape features, Shape ranks_depth, Shape ranks_feat,
              Shape ranks_bev, Shape starts, Shape lengths, Shape grid) const {
    r.require(features.rank() >= 1, "features must be [..., C]");
    r.require(grid.rank() < OPGRAFT_MAX_RANK, "grid must have at most 7 extents");
    r.require(ranks_depth == ranks_feat && ranks_depth == ranks_bev,
              "the three ranks must be equally long");
    r.require(starts == lengths, "interval_starts and interval_lengths must be equally long");
    for (const Shape& each : {depth, features, ranks_bev, starts, grid}) {
      r.require(each.numel() <= kMaxInt32Count,
                "each input must have at most 2,000,000,000 elements, and the grid as many cells");
    }
    r.require(features[-1] <= kMaxInt32Count, "there must be at most 2,000,000,000 channels");
    grid.push_back(features[-1]);
    return grid;
  }

  template <class T, class Index, class Ctx>
  static void run(Ctx ctx, const BevPool&, In<T> depth, In<T> features, In<Index, 1> ranks_depth,
                  In<Index, 1> ranks_feat, In<Index, 1> ranks_bev, In<Index, 1> starts,
                  In<Index, 1> lengths, Out<T> y) {
    if (y.numel() == 0) return;
    const int64_t channels = y.size(-1);
    bev::pool(ctx, bev::Problem<T, Index>{
                       depth.data(), features.data(), ranks_depth.data(), ranks_feat.data(),
                       ranks_bev.data(), starts.data(), lengths.data(), y.data(),
                       int(depth.numel()), int(features.numel() / channels), int(channels),
                       int(ranks_bev.numel()), int(starts.numel()), int(y.numel() / channels)});
  }
};

}  // namespace

OPGRAFT_REGISTER(BevPool);

}  // namespace opgraft
