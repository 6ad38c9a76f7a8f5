// The definitions of sort and topk. docs/ops/sort.md gives their meaning.
#include <opgraft/opgraft.h>

#include "problem.h"
#include "workspace.h"

namespace opgraft {
namespace {

// Returns `dim` as an axis of x, counted from the front.
int checked_axis(Rule& r, const Shape& x, int64_t dim) {
  r.require(dim >= -x.rank() && dim < x.rank(), "dim must be an axis of x");
  r.require(x.numel() <= kMaxInt32Count, "x must have at most 2,000,000,000 elements");
  return int(dim < 0 ? dim + x.rank() : dim);
}

template <class T, class Ctx>
void sort_along(const Ctx& ctx, int dim, bool descending, In<T> x, Out<T> values,
                Out<int64_t> indices) {
  if (values.numel() == 0) return;
  sorting::SortProblem p{};
  p.x = x.data();
  p.format = sorting::Format::of<T>();
  p.descending = descending;
  p.extent = p.length = int(x.size(dim));
  p.rows = int(x.numel() / p.extent);
  p.inner = 1;
  for (int axis = (dim < 0 ? dim + x.rank() : dim) + 1; axis < x.rank(); ++axis) {
    p.inner *= int(x.size(axis));
  }
  p.kept = int(values.size(dim));
  p.values = values.data();
  p.indices = indices.data();
  sorting::sort(ctx, p);
}

struct Sort {
  int64_t dim = -1;
  bool descending = false;

  using dtypes = sorting::SortedTypes;
  static constexpr auto schema = op("opgraft::sort")
                                     .inputs("x")
                                     .outputs("values", "indices")
                                     .attr("dim", &Sort::dim)
                                     .attr("descending", &Sort::descending)
                                     .doc("A stable sort along one axis, as torch.sort.");

  Shapes shape(Rule& r, Shape x) const {
    sorting::reserve_sort(r, x.numel(), x[checked_axis(r, x, dim)]);
    return {x, x};
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const Sort& op, In<T> x, Out<T> values, Out<int64_t> indices) {
    sort_along(ctx, int(op.dim), op.descending, x, values, indices);
  }
};

struct Topk {
  int64_t dim = -1;
  bool largest = true;

  using dtypes = sorting::SortedTypes;
  static constexpr auto schema =
      op("opgraft::topk")
          .inputs("x")
          .size_inputs("k")
          .outputs("values", "indices")
          .attr("dim", &Topk::dim)
          .attr("largest", &Topk::largest)
          .doc("The k largest or smallest elements along one axis, as torch.topk, for any k.");

  Shapes shape(Rule& r, Shape x, Shape k) const {
    const int axis = checked_axis(r, x, dim);
    r.require(k.rank() == 1, "k must be one number");
    r.require(k[0] <= x[axis], "k must be at most the extent of dim");
    Shape y = x;
    y[axis] = k[0];
    const Condition selects =
        r.on(Device::cuda) && x[axis] >= sorting::CudaTuning::kMinSelectLength;
    r.scratch<sorting::SelectExchange>(select(selects, 1, 0));
    r.scratch<int>(select(selects, y.numel(), 0));
    sorting::reserve_sort(r, x.numel(), k[0]);
    return {y, y};
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const Topk& op, In<T> x, Out<T> values, Out<int64_t> indices) {
    sort_along(ctx, int(op.dim), op.largest, x, values, indices);
  }
};

}  // namespace

OPGRAFT_REGISTER(Sort);
OPGRAFT_REGISTER(Topk);

}  // namespace opgraft
