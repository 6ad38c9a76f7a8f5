// The definition of unique. docs/ops/sort.md gives its meaning.
#include <opgraft/opgraft.h>

#include "problem.h"
#include "workspace.h"

namespace opgraft {
namespace {

struct Unique {
  bool padded = false;

  using dtypes = sorting::SortedTypes;
  static constexpr auto schema =
      op("opgraft::unique")
          .inputs("x")
          .outputs("values", "inverse", "counts", "first", "count")
          .attr("padded", &Unique::padded)
          .doc("The distinct entries along the first axis, in ascending order, as torch.unique.");

  Shapes shape(Rule& r, Shape x) const {
    r.require(x.rank() >= 1, "x must have at least one axis");
    r.require(x.numel() <= kMaxInt32Count, "x must have at most 2,000,000,000 elements");
    r.require(x.numel() > 0 || x[0] == 0, "x must have rows that are not empty, or no rows");
    const Dim length = x[0];
    r.scratch<int>(2 * length);
    sorting::reserve_sort(r, length, length);
    r.scratch<bool>(select(r.on(Device::cuda), length, 0));
    r.scratch<sorting::Runs>(select(r.on(Device::cuda), sorting::kMaxRunBlocks, 0));
    if (!padded) x[0] = r.counted_by(4, length);
    return {x, {length}, {x[0]}, {x[0]}, {}};
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const Unique& op, In<T> x, Out<T> values, Out<int64_t, 1> inverse,
                  Out<int64_t, 1> counts, Out<int64_t, 1> first, Out<int32_t, 0> count) {
    const int length = int(x.size(0));
    const int width = length == 0 ? 0 : int(x.numel() / length);
    sorting::unique(ctx,
                    {x.data(), sorting::Format::of<T>(), length, width, op.padded, values.data(),
                     inverse.data(), counts.data(), first.data(), count.data()});
  }
};

}  // namespace

OPGRAFT_REGISTER(Unique);

}  // namespace opgraft
