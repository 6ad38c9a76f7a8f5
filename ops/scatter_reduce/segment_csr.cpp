// The definition of segment_csr. docs/ops/scatter_reduce.md gives its meaning.
#include <opgraft/opgraft.h>

#include "problem.h"

namespace opgraft {
namespace {

struct SegmentCsr {
  enum class Reduce : uint8_t { sum, mean, min, max };
  Reduce reduce = Reduce::sum;

  using dtypes = reducing::ReducedTypes;
  static constexpr auto schema =
      op("opgraft::segment_csr")
          .inputs("src", "indptr")
          .outputs("y")
          .attr("reduce", &SegmentCsr::reduce, "sum", "mean", "min", "max")
          .doc("Reduces consecutive ranges of rows, as torch_scatter.segment_csr.");

  Shape shape(Rule& r, Shape src, Shape indptr) const {
    r.require(indptr.rank() >= 1 && indptr.rank() <= src.rank(),
              "indptr must have at least one axis, and at most as many as src");
    const int dim = indptr.rank() - 1;
    for (int axis = 0; axis < dim; ++axis) {
      r.require(indptr[axis] == src[axis], "indptr must have src's extents before its last axis");
    }
    Shape y = src;
    y[dim] = max(indptr[dim] - 1, 0);
    r.require(src.numel() <= kMaxInt32Count && y.numel() <= kMaxInt32Count,
              "src and the output must each have at most 2,000,000,000 elements");
    reducing::reserve_segments(r, r.on(Device::cuda), src.numel());
    return y;
  }

  reducing::Reduction reduction() const {
    using reducing::Operation;
    const Operation operation = reduce == Reduce::min   ? Operation::min_skipping_nan
                                : reduce == Reduce::max ? Operation::max_skipping_nan
                                                        : Operation::sum;
    return {operation, reduce == Reduce::mean, false, false};
  }

  template <class T, class Index, class Ctx>
  static void run(Ctx ctx, const SegmentCsr& op, In<T> src, In<Index> indptr, Out<T> y) {
    if (y.numel() == 0) return;
    const int dim = std::max(indptr.rank(), 1) - 1;
    reducing::SegmentProblem<T> p{};
    p.src = src.data();
    p.indptr = indptr;
    p.y = y.data();
    p.reduction = op.reduction();
    p.batches = int(indptr.numel() / indptr.size(dim));
    p.rows = int(src.size(dim));
    p.segments = int(y.size(dim));
    p.channels = int(y.numel() / p.batches / p.segments);
    reducing::reduce_segments(ctx, p);
  }
};

}  // namespace

OPGRAFT_REGISTER(SegmentCsr);

}  // namespace opgraft
