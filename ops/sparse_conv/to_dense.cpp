// The definition of sparse_to_dense, and its CPU kernel. docs/ops/sparse_conv.md gives its meaning.
#include "to_dense.h"

#include <opgraft/opgraft.h>

namespace opgraft::sparse {

template <class T>
void densify(const Cpu& ctx, const Densification<T>& p) {
  for (int cell = 0; cell < p.cells(); ++cell) p.clear(cell);
  for (int row = 0; row < p.count.rows(); ++row) p.claim(row);
  const T background(p.count.background());
  ctx.parallel_for(int64_t{p.grid.batch} * p.channels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const int32_t* rows = p.rows + plane / p.channels * p.volume;
      const T* column = p.features + plane % p.channels;
      for (int cell = 0; cell < p.volume; ++cell) {
        p.y[plane * p.volume + cell] =
            rows[cell] == kMaxRows ? background : column[int64_t{rows[cell]} * p.channels];
      }
    }
  });
}

namespace {

struct SparseToDense {
  static constexpr auto schema = op("opgraft::sparse_to_dense")
                                     .inputs("features", "indices", "count")
                                     .size_inputs("grid")
                                     .outputs("y")
                                     .doc("Scatters a sparse tensor into [batch, C, ...extents].");

  Shape shape(Rule& r, Shape features, Shape indices, Shape count, Shape grid) const {
    r.require(grid.rank() >= 2 && grid.rank() <= 1 + kAxes,
              "grid must be the batch size and 1 to 3 extents");
    r.require(indices == Shape{features[0], grid.rank()},
              "indices must have the rows of features, and a column for each item of grid");
    r.require(count[0] == 1, "count must have the shape [1]");
    r.require(features[0] <= kMaxRows, "a capacity must be at most 16,000,000");
    r.require(max(grid.numel(), features[1]) <= kMaxInt32Count,
              "there must be at most 2,000,000,000 cells, and as many channels");
    r.scratch<int32_t>(grid.numel());
    Shape y{grid[0], features[1]};
    for (int axis = 1; axis < grid.rank(); ++axis) y.push_back(grid[axis]);
    return y;
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const SparseToDense&, In<T, 2> features, In<int32_t, 2> indices,
                  In<int32_t, 1> count, Out<T> y) {
    if (y.numel() == 0) return;
    const int rank = y.rank() - 2;
    Grid grid{int(y.size(0)), {1, 1, 1}};
    for (int axis = 1; axis <= rank; ++axis) grid.extents[kAxes - axis] = int(y.size(-axis));
    const int volume = grid.extents[0] * grid.extents[1] * grid.extents[2];
    densify(ctx, Densification<T>{features.data(),
                                  {indices.data(), rank},
                                  {count.data(), int(features.size(0))},
                                  grid,
                                  volume,
                                  int(y.size(1)),
                                  y.data(),
                                  ctx.template scratch<int32_t>(int64_t{grid.batch} * volume)});
  }
};

}  // namespace

OPGRAFT_REGISTER(SparseToDense);

}  // namespace opgraft::sparse
