// The op's definition. docs/ops/deform_conv2d.md gives its meaning.
#include <opgraft/opgraft.h>

#include <algorithm>
#include <optional>

#include "problem.h"

namespace opgraft {
namespace {

// An empty list gives `fallback`, and a short list repeats.
int64_t entry(const std::vector<int64_t>& list, size_t index, int64_t fallback) {
  return list.empty() ? fallback : list[index % list.size()];
}

bool all_in_range(const std::vector<int64_t>& list, int64_t lowest) {
  return std::all_of(list.begin(), list.end(),
                     [&](int64_t each) { return each >= lowest && each <= kMaxSampledExtent; });
}

struct DeformConv2d {
  std::vector<int64_t> stride = {1, 1};
  std::vector<int64_t> padding = {0, 0};
  std::vector<int64_t> dilation = {1, 1};
  bool allow_tf32 = false;

  using dtypes = FloatsWithCoordinates;
  static constexpr auto schema =
      op("opgraft::deform_conv2d")
          .inputs("x", "offset", "weight", "bias", "mask")
          .outputs("y")
          .attr("stride", &DeformConv2d::stride)
          .attr("padding", &DeformConv2d::padding)
          .attr("dilation", &DeformConv2d::dilation)
          .attr("allow_tf32", &DeformConv2d::allow_tf32)
          .channels_last("x", "y")
          .doc("Deformable convolution, as torchvision.ops.deform_conv2d.");

  Dim output_extent(Rule& r, int axis, Dim in, Dim taps) const {
    const Dim padded = in + entry(padding, axis, 0) + entry(padding, axis + 2, 0);
    const Dim dilated_size = entry(dilation, axis, 1) * (taps - 1) + 1;
    r.require(taps >= 1 && dilated_size <= padded, "the dilated kernel must fit into the padded x");
    r.require(padded <= kMaxSampledExtent, "x's padded extents must be at most 16,000,000");
    return max(padded - dilated_size, 0) / entry(stride, axis, 1) + 1;
  }

  Shape shape(Rule& r, Shape x, Shape offset, Shape weight, std::optional<Shape> bias,
              std::optional<Shape> mask) const {
    r.require(stride.size() <= 2 && all_in_range(stride, 1), "stride must be two positive numbers");
    r.require(dilation.size() <= 2 && all_in_range(dilation, 1),
              "dilation must be two positive numbers");
    r.require(padding.size() <= 4 && padding.size() != 3 && all_in_range(padding, 0),
              "padding must be two or four non-negative numbers");
    auto [n, c, h, w] = x.dims<4>();
    auto [outputs, group_channels, rows, columns] = weight.dims<4>();
    Shape y{n, outputs, output_extent(r, 0, h, rows), output_extent(r, 1, w, columns)};

    const Dim taps = max(rows * columns, 1);
    const Dim groups = max(c / max(group_channels, 1), 1);
    const Dim offset_groups = max(offset[1] / (2 * taps), 1);
    r.require(c >= 1 && groups * group_channels == c && outputs % groups == 0,
              "weight must be [O, C / groups, KH, KW], where groups divides C and O");
    r.require(
        offset == Shape{n, 2 * offset_groups * taps, y[2], y[3]} && c % offset_groups == 0,
        "offset must be [N, 2 * offset groups * KH * KW, H', W'], where those groups divide C");
    if (mask) {
      r.require(*mask == Shape{n, offset_groups * taps, y[2], y[3]},
                "mask must have offset's shape, with half the channels");
    }
    if (bias) r.require((*bias)[0] == outputs, "bias must be [O], as weight is [O, ...]");
    r.require(max(n, 1) * max(h * w, y[2] * y[3]) <= kMaxInt32Count,
              "x and y must each have at most 2,000,000,000 pixels in the batch");
    r.require(max(outputs, 1) * c * taps <= kMaxInt32Count,
              "O * C * KH * KW must be at most 2,000,000,000");

    const deform::Workspace<Dim> space(r.element_size(0), x.numel(), groups, outputs / groups,
                                       group_channels, taps);
    r.scratch<uint8_t>(select(space.is_within_budget(), space.x_bytes + space.weight_bytes, 0));
    return y;
  }

  template <class T, class Offset, class Ctx>
  static void run(Ctx ctx, const DeformConv2d& op, In<T, 4> x, In<Offset, 4> offset,
                  In<T, 4> weight, Maybe<T, 1> bias, Maybe<T, 4> mask, Out<T, 4> y) {
    if (y.numel() == 0) return;
    const auto axis = [&](int index) -> deform::Axis {
      return {int(x.size(2 + index)),           int(y.size(2 + index)),
              int(weight.size(2 + index)),      int(entry(op.stride, index, 1)),
              int(entry(op.padding, index, 0)), int(entry(op.dilation, index, 1))};
    };
    deform::Problem<T> p{};
    p.x = x.data();
    p.offset = offset;
    p.weight = weight.data();
    p.bias = bias.data();
    p.mask = mask;
    p.y = y.data();
    p.has_mask = bool(mask);
    p.x_channels_last = x.channels_last();
    p.y_channels_last = y.channels_last();
    p.allow_tf32 = op.allow_tf32;
    p.vertical = axis(0);
    p.horizontal = axis(1);
    p.images = int(x.size(0));
    p.channels = int(x.size(1));
    p.outputs = int(y.size(1));
    p.groups = int(x.size(1) / weight.size(1));
    p.offset_groups = int(offset.size(1) / 2 / p.taps());
    deform::convolve(ctx, p);
  }
};

}  // namespace

OPGRAFT_REGISTER(DeformConv2d);

}  // namespace opgraft
