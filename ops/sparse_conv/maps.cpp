// The definitions of the ops that build neighbour maps. docs/ops/sparse_conv.md gives their
// meaning.
#include "maps.h"

#include <opgraft/opgraft.h>

#include <algorithm>
#include <numeric>

namespace opgraft::sparse {
namespace {

using List = std::vector<int64_t>;

constexpr int64_t kMaxTaps = 65'536;
// With this limit, the arithmetic on coordinates stays within 32 bits.
constexpr int64_t kMaxExtent = 500'000'000;

// The product of a list's items, or the limit plus one if it is larger.
int64_t product(const List& list, int64_t limit) {
  const double exact = std::accumulate(list.begin(), list.end(), 1.0, std::multiplies<>());
  return exact > double(limit) ? limit + 1 : int64_t(exact);
}

// The attributes that both ops have.
struct Layer {
  List grid;
  List kernel_size = {3};
  List stride = {1};
  List padding = {0};
  List dilation = {1};
  List output_shape;
  bool transposed = false;
  bool fill_padding = true;

  int rank() const { return int(grid.size()) - 1; }

  // A list of one item holds for every axis.
  static int64_t item(const List& list, int axis) { return list[list.size() == 1 ? 0 : axis]; }

  int64_t span(int axis) const { return item(dilation, axis) * (item(kernel_size, axis) - 1) + 1; }

  int64_t output_extent(int axis) const {
    if (!output_shape.empty()) return item(output_shape, axis);
    const int64_t borders = 2 * item(padding, axis);
    if (transposed) return (grid[1 + axis] - 1) * item(stride, axis) - borders + span(axis);
    const int64_t room = grid[1 + axis] + borders - span(axis);
    return room < 0 ? 0 : room / item(stride, axis) + 1;
  }

  List output_grid() const {
    List extents = {grid[0]};
    for (int axis = 0; axis < rank(); ++axis) extents.push_back(output_extent(axis));
    return extents;
  }

  void check_attributes(Rule& r) const {
    const auto is_in_range = [](const List& list, int64_t lowest) {
      return std::all_of(list.begin(), list.end(),
                         [&](int64_t each) { return each >= lowest && each <= kMaxExtent; });
    };
    r.require(rank() >= 1 && rank() <= kAxes && is_in_range(grid, 1),
              "grid must be the batch size and 1 to 3 extents, each 1 to 500,000,000");
    const auto check_list = [&](const List& list, int64_t lowest, const std::string& name) {
      r.require((list.size() == 1 || int(list.size()) == rank()) && is_in_range(list, lowest),
                name + " must have one item, or one for each spatial axis, each " +
                    std::to_string(lowest) + " to 500,000,000");
    };
    check_list(kernel_size, 1, "kernel_size");
    check_list(stride, 1, "stride");
    check_list(padding, 0, "padding");
    check_list(dilation, 1, "dilation");
    if (!output_shape.empty()) check_list(output_shape, 1, "output_shape");

    List kernel;
    for (int axis = 0; axis < rank(); ++axis) {
      kernel.push_back(item(kernel_size, axis));
      r.require(output_extent(axis) >= 1, "the dilated kernel must fit into the padded grid");
      const int64_t coarse = transposed ? grid[1 + axis] : output_extent(axis);
      r.require((coarse - 1) * item(stride, axis) + span(axis) <= kMaxExtent,
                "the padded grid's extents must be at most 500,000,000");
    }
    r.require(product(kernel, kMaxTaps) <= kMaxTaps, "the kernel must have at most 65,536 taps");
    r.require(std::max(product(grid, kMaxCells), product(output_grid(), kMaxCells)) <= kMaxCells,
              "the input's and the output's grid must each have at most 10^12 cells");
  }

  void check_sites(Rule& r, const Shape& indices, const Shape& count) const {
    r.require(indices[1] == rank() + 1, "indices must have a column for each item of grid");
    r.require(indices[0] <= kMaxRows, "a capacity must be at most 16,000,000");
    r.require(count[0] == 1, "a count must have the shape [1]");
  }

  Geometry geometry() const {
    const Grid unit{int(grid[0]), {1, 1, 1}};
    Geometry made{unit, unit, {}, transposed};
    for (int axis = 0; axis < rank(); ++axis) {
      const int padded = axis + kAxes - rank();
      made.input.extents[padded] = int(grid[1 + axis]);
      made.output.extents[padded] = int(output_extent(axis));
      Window& window = made.windows[padded];
      window = {int(item(kernel_size, axis)), int(item(stride, axis)), int(item(padding, axis)),
                int(item(dilation, axis))};
      const int period = window.stride / std::gcd(int(window.stride), window.dilation);
      window.period = transposed ? 1 : std::min(period, window.taps);
      window.fan_out = divide_up(window.taps, window.period);
    }
    return made;
  }

  Indices<const int32_t> sites(In<int32_t, 2> indices) const { return {indices.data(), rank()}; }
};

template <class Schema>
constexpr auto with_layer_attributes(Schema schema) {
  return schema.required_attr("grid", &Layer::grid)
      .attr("kernel_size", &Layer::kernel_size)
      .attr("stride", &Layer::stride)
      .attr("padding", &Layer::padding)
      .attr("dilation", &Layer::dilation)
      .attr("output_shape", &Layer::output_shape)
      .attr("transposed", &Layer::transposed)
      .attr("fill_padding", &Layer::fill_padding);
}

struct SparseNeighbours : Layer {
  static constexpr auto schema =
      with_layer_attributes(op("opgraft::sparse_neighbours"))
          .inputs("indices", "count", "output_indices", "output_count")
          .outputs("neighbours")
          .doc("The neighbour map of a submanifold or an inverse sparse convolution.");

  Shape shape(Rule& r, Shape indices, Shape count, Shape output_indices, Shape output_count) const {
    check_attributes(r);
    check_sites(r, indices, count);
    check_sites(r, output_indices, output_count);
    r.scratch<SiteTable::Entry>(Lookup::slots_for(indices[0]));
    return {geometry().taps(), output_indices[0]};
  }

  template <class Ctx>
  static void run(Ctx ctx, const SparseNeighbours& op, In<int32_t, 2> indices, In<int32_t, 1> count,
                  In<int32_t, 2> output_indices, In<int32_t, 1> output_count,
                  Out<int32_t, 2> neighbours) {
    const int inputs = int(indices.size(0));
    const int outputs = int(output_indices.size(0));
    build(ctx, Lookup{op.geometry(),
                      op.sites(indices),
                      {count.data(), inputs},
                      op.sites(output_indices),
                      {output_count.data(), outputs},
                      {neighbours.data(), outputs},
                      op.fill_padding,
                      ctx.template scratch<SiteTable::Entry>(Lookup::slots_for(inputs))});
  }
};

struct SparseOutputSites : Layer {
  int64_t capacity = 0;

  static constexpr auto schema =
      with_layer_attributes(op("opgraft::sparse_output_sites"))
          .inputs("indices", "count")
          .outputs("output_indices", "output_count", "neighbours")
          .attr("capacity", &SparseOutputSites::capacity)
          .doc("The output sites of a strided or transposed sparse convolution, and their map.");

  int64_t output_cells() const { return product(output_grid(), kMaxCells); }

  Shapes shape(Rule& r, Shape indices, Shape count) const {
    check_attributes(r);
    check_sites(r, indices, count);
    r.require(capacity >= 0 && capacity <= kMaxRows, "capacity must be 0 to 16,000,000");
    const Dim candidates = indices[0] * geometry().fan_out();
    r.require(candidates <= kMaxExtent,
              "the input's capacity times the outputs of one input must be at most 500,000,000");
    const Dim max_outputs = min(candidates, output_cells());
    r.scratch<SiteTable::Entry>(Expansion::slots_for(max_outputs));
    r.scratch<int32_t>(Expansion::slots_for(max_outputs));
    r.scratch<int32_t>(select(r.on(Device::cuda), 2 * candidates, 0));
    r.scratch<int32_t>(kMaxNumberingBlocks);
    const Dim rows = min(max_outputs, capacity == 0 ? kMaxRows : capacity);
    return {{rows, rank() + 1}, {1}, {geometry().taps(), rows}};
  }

  template <class Ctx>
  static void run(Ctx ctx, const SparseOutputSites& op, In<int32_t, 2> indices,
                  In<int32_t, 1> count, Out<int32_t, 2> output_indices,
                  Out<int32_t, 1> output_count, Out<int32_t, 2> neighbours) {
    const Geometry geometry = op.geometry();
    const auto max_outputs = int(std::min(indices.size(0) * geometry.fan_out(), op.output_cells()));
    const int slots = Expansion::slots_for(max_outputs);
    build(ctx, Expansion{geometry,
                         op.sites(indices),
                         {count.data(), int(indices.size(0))},
                         {output_indices.data(), op.rank()},
                         output_count.data(),
                         {neighbours.data(), int(neighbours.size(1))},
                         op.fill_padding,
                         max_outputs,
                         ctx.template scratch<SiteTable::Entry>(slots),
                         ctx.template scratch<int32_t>(slots)});
  }
};

}  // namespace

OPGRAFT_REGISTER(SparseNeighbours);
OPGRAFT_REGISTER(SparseOutputSites);

}  // namespace opgraft::sparse
