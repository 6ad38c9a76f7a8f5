// The definition of scatter_reduce. docs/ops/scatter_reduce.md gives its meaning.
#include <opgraft/opgraft.h>

#include "../sort/workspace.h"
#include "problem.h"

namespace opgraft {
namespace {

using reducing::CudaTuning;

// The extents of a tensor, with the interface of a Shape.
struct Extents {
  template <class T>
  explicit Extents(const View<T>& view) : count(view.rank()) {
    for (int axis = 0; axis < count; ++axis) extents[axis] = view.size(axis);
  }
  int rank() const { return count; }
  int64_t operator[](int axis) const { return extents[axis]; }

  int count;
  int64_t extents[OPGRAFT_MAX_RANK] = {};
};

// The product of the extents from `begin` up to `end`.
template <class Dims>
auto volume(const Dims& dims, int begin, int end) {
  decltype(dims[0]) product = 1;
  for (int axis = begin; axis < end; ++axis) product = product * dims[axis];
  return product;
}

// Whether each index moves a whole row of at least `channels`, and either each batch has its
// own indices or all share them. The shape rule asks this of symbols, and the kernel of numbers.
template <class Dims>
auto has_wide_rows(const Dims& x, const Dims& index, const Dims& src, int dim, int channels) {
  const auto batches = volume(index, 0, dim);
  auto holds = volume(x, dim + 1, x.rank()) >= channels && volume(index, dim + 1, x.rank()) == 1 &&
               index[dim] == src[dim] && (batches == 1 || batches == volume(src, 0, dim));
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axis != dim) holds = holds && src[axis] == x[axis];
  }
  return holds;
}

// Whether a scatter of whole rows is faster, on CUDA, by sorting them than with atomics or lists.
template <class Dims>
auto is_worth_sorting(const Dims& x, const Dims& src, int dim, bool is_sum) {
  const auto elements = volume(src, 0, x.rank());
  const auto cells = volume(x, 0, x.rank());
  const auto is_beyond_lists = elements > (is_sum ? CudaTuning::kMaxListedElements : 0) ||
                               elements > cells * CudaTuning::kMaxMeanListLength ||
                               volume(x, dim + 1, x.rank()) > CudaTuning::kMaxListedChannels;
  return (elements > CudaTuning::kMaxAtomicElements && is_beyond_lists) ||
         cells > CudaTuning::kMaxAtomicCells;
}

// Whether the shapes allow a sum by lists of rows.
template <class Dims>
auto has_listable_rows(const Dims& x, const Dims& index, const Dims& src, int dim) {
  return has_wide_rows(x, index, src, dim, CudaTuning::kMinListedChannels) &&
         volume(x, dim + 1, x.rank()) <= CudaTuning::kMaxListedChannels &&
         !is_worth_sorting(x, src, dim, true);
}

// Lists the source's axes, and merges neighbours that are contiguous in the index and the output.
template <class T>
void list_axes(reducing::ScatterProblem<T>& p, const Extents& x, const Extents& index,
               const Extents& src, int dim) {
  for (int axis = src.rank() - 1; axis >= 0; --axis) {
    if (src[axis] == 1) continue;
    const reducing::Axis next{int(src[axis]),
                              index[axis] == 1 ? 0 : int(volume(index, axis + 1, src.rank())),
                              axis == dim ? 0 : int(volume(x, axis + 1, src.rank()))};
    reducing::Axis& last = p.axes[std::max(p.rank - 1, 0)];
    if (p.rank > 0 && next.index_stride == last.index_stride * last.extent &&
        next.cell_stride == last.cell_stride * last.extent) {
      last.extent *= next.extent;
    } else {
      p.axes[p.rank++] = next;
    }
  }
  if (p.rank == 0) p.axes[p.rank++] = {1, 0, 0};
}

struct ScatterReduce {
  enum class Reduce : uint8_t { sum, prod, mean, amax, amin };
  int64_t dim = 0;
  Reduce reduce = Reduce::sum;
  bool include_self = true;
  bool wrap_negative = false;

  using dtypes = reducing::ReducedTypes;
  static constexpr auto schema =
      op("opgraft::scatter_reduce")
          .inputs("x", "index", "src")
          .outputs("y")
          .attr("dim", &ScatterReduce::dim)
          .attr("reduce", &ScatterReduce::reduce, "sum", "prod", "mean", "amax", "amin")
          .attr("include_self", &ScatterReduce::include_self)
          .attr("wrap_negative", &ScatterReduce::wrap_negative)
          .doc("Reduces src into x at the given indices, as torch.scatter_reduce.");

  int axis_in(int rank) const { return int(dim < 0 ? dim + rank : dim); }
  bool is_sum() const { return reduce == Reduce::sum || reduce == Reduce::mean; }

  Shape shape(Rule& r, Shape x, Shape index, Shape src) const {
    r.require(dim >= -x.rank() && dim < x.rank(), "dim must be an axis of x");
    r.require(index.rank() == x.rank() && src.rank() == x.rank(),
              "x, index and src must have the same rank");
    const int along = axis_in(x.rank());
    for (int axis = 0; axis < x.rank(); ++axis) {
      r.require(index[axis] == src[axis] || index[axis] == 1,
                "each extent of index must be src's, or 1");
      if (axis != along) r.require(src[axis] <= x[axis], "src must fit into x, except along dim");
    }
    r.require(x.numel() <= kMaxInt32Count && src.numel() <= kMaxInt32Count,
              "x and src must each have at most 2,000,000,000 elements");
    reserve_workspace(r, x, index, src, along);
    return x;
  }

  // Over a range of shapes several CUDA algorithms can occur, so it reserves for each.
  void reserve_workspace(Rule& r, const Shape& x, const Shape& index, const Shape& src,
                         int along) const {
    const Condition may_sort =
        r.on(Device::cuda) && has_wide_rows(x, index, src, along, CudaTuning::kMinSortedChannels);
    const Condition sorts = may_sort && is_worth_sorting(x, src, along, is_sum());
    const Dim most = min(x.numel(), CudaTuning::kMaxAtomicCells);
    const Dim cells = select(may_sort, select(sorts, 0, most), x.numel());
    r.scratch<int64_t>(cells);
    const bool counts_terms = reduce == Reduce::mean || !include_self;
    r.scratch<int>(counts_terms ? cells : select(r.on(Device::cpu), cells, 0));

    if (is_sum()) {
      const Condition may_list = r.on(Device::cuda) && has_listable_rows(x, index, src, along);
      const Dim most_lists = most / CudaTuning::kMinListedChannels;
      const Dim lists = select(may_list, min(volume(x, 0, along + 1), most_lists), 0);
      r.scratch<int>(lists);
      r.scratch<int>(lists * CudaTuning::kListSlots);
      r.scratch<int>(lists * CudaTuning::kMaxMeanListLength);
    }

    const Dim rows = select(sorts, volume(src, 0, along + 1), 0);
    r.scratch<uint32_t>(rows);
    r.scratch<int>(rows);
    r.scratch<int>(select(sorts, volume(x, 0, along + 1) + 1, 0));
    sorting::reserve_radix_sort(r, sorts, rows, sizeof(uint32_t));
    reducing::reserve_segments(r, sorts, src.numel());
  }

  reducing::Reduction reduction() const {
    using reducing::Operation;
    const Operation operation = reduce == Reduce::prod   ? Operation::product
                                : reduce == Reduce::amax ? Operation::max
                                : reduce == Reduce::amin ? Operation::min
                                                         : Operation::sum;
    return {operation, reduce == Reduce::mean, include_self, true};
  }

  template <class T, class Index, class Ctx>
  static void run(Ctx ctx, const ScatterReduce& op, In<T> x, In<Index> index, In<T> src, Out<T> y) {
    if (y.numel() == 0) return;
    const int dim = op.axis_in(x.rank());
    reducing::ScatterProblem<T> p{};
    p.x = x.data();
    p.src = src.data();
    p.y = y.data();
    p.targets = {index, int(x.size(dim)), op.wrap_negative};
    p.reduction = op.reduction();
    p.cells = int(x.numel());
    p.elements = int(src.numel());
    if (p.elements > 0) {
      const Extents of_x(x);
      const Extents of_index(index);
      const Extents of_src(src);
      p.indices = int(index.numel());
      p.length = int(src.size(dim));
      p.inner = int(volume(of_x, dim + 1, x.rank()));
      p.sorts_rows = has_wide_rows(of_x, of_index, of_src, dim, CudaTuning::kMinSortedChannels) &&
                     is_worth_sorting(of_x, of_src, dim, op.is_sum());
      p.may_list_rows = op.is_sum() && has_listable_rows(of_x, of_index, of_src, dim);
      list_axes(p, of_x, of_index, of_src, dim);
    }
    reducing::scatter(ctx, p);
  }
};

}  // namespace

OPGRAFT_REGISTER(ScatterReduce);

}  // namespace opgraft
