// The definition of sparse_conv. docs/ops/sparse_conv.md gives its meaning.
#include "convolution.h"

#include <opgraft/opgraft.h>

namespace opgraft::sparse {
namespace {

struct SparseConv {
  float negative_slope = 1;
  bool fill_padding = true;

  static constexpr auto schema =
      op("opgraft::sparse_conv")
          .inputs("features", "weight", "neighbours", "count", "bias", "residual")
          .outputs("y")
          .attr("negative_slope", &SparseConv::negative_slope)
          .attr("fill_padding", &SparseConv::fill_padding)
          .doc("A sparse convolution along a neighbour map, with bias, residual and activation.");

  Shape shape(Rule& r, Shape features, Shape weight, Shape neighbours, Shape count,
              std::optional<Shape> bias, std::optional<Shape> residual) const {
    r.require(weight.rank() >= 3, "weight must be [O, ...kernel, C]");
    Dim taps = 1;
    for (int axis = 1; axis < weight.rank() - 1; ++axis) taps = taps * weight[axis];
    const Dim in_channels = features[1];
    const Shape y{neighbours[1], weight[0]};
    r.require(weight[-1] == in_channels && in_channels >= 1,
              "weight must be [O, ...kernel, C], as features are [capacity, C] with C at least 1");
    r.require(neighbours[0] == taps && taps >= 1,
              "neighbours must be [taps, capacity], with the taps of weight's kernel");
    r.require(count[0] == 1, "count must have the shape [1]");
    if (bias) r.require((*bias)[0] == y[1], "bias must be [O], as weight is [O, ...]");
    if (residual) r.require(*residual == y, "residual must be [capacity, O], as the result is");
    r.require(max(features[0], y[0]) <= kMaxRows, "a capacity must be at most 16,000,000");
    r.require(max(y[1], 1) * taps * in_channels <= 100'000'000,
              "weight must have at most 100,000,000 elements");

    const Dim row_bytes = in_channels * r.element_size(0);
    const Dim padded_bytes = ceil_div(row_bytes, kPackBytes) * kPackBytes;
    const Dim on_cuda = select(padded_bytes == row_bytes, 0, features[0] + y[1] * taps);
    const Dim on_cpu = taps * in_channels * ceil_div(y[1], kCpuChannelMultiple);
    r.scratch<uint8_t>(select(r.on(Device::cuda), on_cuda * padded_bytes,
                              on_cpu * kCpuChannelMultiple * sizeof(float)));
    return y;
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const SparseConv& op, In<T, 2> features, In<T> weight,
                  In<int32_t, 2> neighbours, In<int32_t, 1> count, Maybe<T, 1> bias,
                  Maybe<T, 2> residual, Out<T, 2> y) {
    if (y.numel() == 0) return;
    const auto capacity = int(y.size(0));
    convolve(ctx, Convolution<T>{features.data(),
                                 weight.data(),
                                 bias ? bias.data() : nullptr,
                                 residual ? residual.data() : nullptr,
                                 y.data(),
                                 {neighbours.data(), capacity},
                                 {count.data(), capacity},
                                 int(features.size(0)),
                                 int(neighbours.size(0)),
                                 int(features.size(1)),
                                 int(y.size(1)),
                                 op.negative_slope,
                                 op.fill_padding});
  }
};

}  // namespace

OPGRAFT_REGISTER(SparseConv);

}  // namespace opgraft::sparse
