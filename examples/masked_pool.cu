// Mean or max pooling over the pixels whose mask is nonzero, with their count as a second output.
// The same kernel code runs on the CPU and on CUDA.
#include <opgraft/opgraft.h>

using namespace opgraft;

struct MaskedPool {
  enum class Reduce : uint8_t { mean, max };
  int64_t stride = 2;
  Reduce reduce = Reduce::mean;

  static constexpr auto schema = op("demo::masked_pool")
                                     .inputs("x", "mask")
                                     .outputs("y", "count")
                                     .attr("stride", &MaskedPool::stride)
                                     .attr("reduce", &MaskedPool::reduce, "mean", "max");

  Shapes shape(Rule& r, Shape x, Shape mask) const {
    auto [n, c, h, w] = x.dims<4>();
    r.require(stride > 0, "stride must be positive");
    r.require(mask == Shape{n, h, w}, "mask must be [N, H, W]");
    const Dim rows = ceil_div(h, stride), columns = ceil_div(w, stride);
    return {{n, c, rows, columns}, {n, rows, columns}};
  }

  // Calls visit(row, column) on each pixel of a window whose mask is nonzero. Returns the count.
  template <class Visit>
  OPGRAFT_HD int visit_window(In<int32_t, 3> mask, int64_t n, int64_t i, int64_t j,
                              Visit visit) const {
    int count = 0;
    for (int64_t row = i * stride; row < mask.size(1) && row / stride == i; ++row) {
      for (int64_t column = j * stride; column < mask.size(2) && column / stride == j; ++column) {
        if (mask(n, row, column) == 0) continue;
        visit(row, column);
        ++count;
      }
    }
    return count;
  }

  template <class T, class Ctx>
  static void run(Ctx ctx, const MaskedPool& op, In<T, 4> x, In<int32_t, 3> mask, Out<T, 4> y,
                  Out<int32_t, 3> count) {
    ctx.for_each(count, [=] OPGRAFT_HD(int64_t n, int64_t i, int64_t j) {
      count(n, i, j) = op.visit_window(mask, n, i, j, [](int64_t, int64_t) {});
    });
    ctx.for_each(y, [=] OPGRAFT_HD(int64_t n, int64_t c, int64_t i, int64_t j) {
      float sum = 0;
      float largest = -INFINITY;
      const int seen = op.visit_window(mask, n, i, j, [&](int64_t row, int64_t column) {
        const float value = x(n, c, row, column);
        sum += value;
        if (value > largest || value != value) largest = value;  // Propagate NaN, as PyTorch does.
      });
      y(n, c, i, j) = seen == 0 ? 0.0F : op.reduce == Reduce::max ? largest : sum / float(seen);
    });
  }
};
OPGRAFT_REGISTER(MaskedPool);
