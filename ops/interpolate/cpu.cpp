// The CPU kernel computes one output row at a time, in fp32, from buffers that stay in the cache.
// Resizing along the width is the expensive step, so it is applied to the input rows or to the
// output rows, whichever are fewer.
#include <utility>

#include "cpu_blend.h"
#include "cpu_doubling.h"
#include "cpu_memory.h"

namespace opgraft::resize {
namespace {

constexpr int kCachedRows = CpuTuning::kCachedRows;
constexpr int kTermsPerBlend = CpuTuning::kTermsPerBlend;

struct Tables {
  WeightTable depth;
  WeightTable height;
  RowResizer width;
};

// The work of one task, with vectors of N floats.
template <class T, int N>
class RowMaker {
 public:
  RowMaker(const Geometry& g, const Tables& tables, const T* x)
      : g_(g),
        tables_(tables),
        x_(x),
        resizes_first_(g.height.max_taps <= kCachedRows && g.height.out > g.height.in),
        reads_all_rows_(g.depth.in == 1 && g.height.step <= g.height.max_taps),
        blended_(g.depth.max_taps * int64_t{g.height.max_taps} > kTermsPerBlend ? 3 : 1,
                 g.in_row()),
        resized_(resizes_first_ ? g.height.max_taps : 0, g.out_row()) {}

  void make_rows(int slice, int begin, int end, RowWriter<T>& writer) {
    plane_ = x_ + int64_t{slice / g_.depth.out} * g_.in_plane();
    slices_ = tables_.depth[slice % g_.depth.out];
    next_row_ = 0;
    for (int y = begin; y < end; ++y) {
      writer.write([&](float* out) {
        if (resizes_first_) return resize_then_blend(y, out);
        tables_.width.resize<N>(blend_inputs(tables_.height[y]), out);
      });
    }
  }

 private:
  static constexpr float kOne = 1;

  // Neighbouring output rows read the same input rows, so a ring buffer keeps the last few, already
  // resized along the width.
  void resize_then_blend(int y, float* out) {
    const auto [begin, count, weights] = tables_.height[y];
    const int slot_mask = g_.height.max_taps - 1;
    Term<float> terms[kCachedRows];
    for (int k = 0; k < count; ++k) {
      const int row = begin + k;
      float* resized = resized_[row & slot_mask];
      if (row >= next_row_) tables_.width.resize<N>(blend_inputs({row, 1, &kOne}), resized);
      terms[k] = {resized, weights[k]};
    }
    next_row_ = begin + count;
    blend<N>(terms, count, g_.out_row(), out);
  }

  // The weighted sum of `rows` over the current slices.
  const float* blend_inputs(const WeightTable::Entry& rows) {
    const int64_t length = g_.in_row();
    const T* first = plane_ + int64_t{slices_.begin} * g_.in_slice() + rows.begin * length;
    if (reads_all_rows_) prefetcher_.advance_to(first + rows.count * length);
    if constexpr (std::is_same_v<T, float>) {
      const T* end = x_ + int64_t{g_.planes} * g_.in_plane();
      const bool has_slack = end - first >= length + RowResizer::kSlack;
      if (slices_.count == 1 && rows.count == 1 && has_slack) return first;
    }

    Term<T> terms[kTermsPerBlend];
    int count = 0;
    float* sum = nullptr;
    for (int z = 0; z < slices_.count; ++z) {
      for (int k = 0; k < rows.count; ++k) {
        if (count == kTermsPerBlend) sum = add_terms(terms, std::exchange(count, 0), sum);
        terms[count++] = {first + int64_t{z} * g_.in_slice() + k * length,
                          slices_.weights[z] * rows.weights[k]};
      }
    }
    return add_terms(terms, count, sum);
  }

  // Long sums are made in parts, which keeps the rounding error small. The running total alternates
  // between buffers 0 and 1, and buffer 2 holds the part.
  float* add_terms(const Term<T>* terms, int count, const float* sum) {
    float* part = blended_[sum ? 2 : 0];
    blend<N>(terms, count, g_.in_row(), part);
    if (!sum) return part;
    float* total = blended_[sum == blended_[0] ? 1 : 0];
    const Term<float> both[] = {{sum, 1}, {part, 1}};
    blend<N>(both, 2, g_.in_row(), total);
    return total;
  }

  const Geometry& g_;
  const Tables& tables_;
  const T* x_;
  bool resizes_first_;
  bool reads_all_rows_;
  RowBuffers blended_;
  RowBuffers resized_;

  Prefetcher prefetcher_;
  const T* plane_ = nullptr;
  WeightTable::Entry slices_{};
  int next_row_ = 0;  // The first input row that is not yet resized.
};

template <class T>
void run(const Cpu& ctx, const Geometry& g, const T* x, T* y) {
  const Tables tables{WeightTable(g.depth), WeightTable(g.height), RowResizer(g)};
  const int height = g.height.out;
  const int64_t rows = int64_t{g.planes} * g.depth.out * height;
  const int64_t elements = g.planes * (int64_t{g.in_plane()} + g.out_plane());
  const int64_t min_rows =
      g.height.out > g.height.in ? CpuTuning::kMinTaskRowsEnlarging : CpuTuning::kMinTaskRows;
  const int64_t grain = std::max(min_rows, CpuTuning::kElementsPerTask * rows / elements);

  ctx.parallel_for(rows, grain, [&](int64_t row, int64_t end) {
    with_best_lanes([&](auto lanes) {
      RowMaker<T, lanes> maker(g, tables, x);
      RowWriter<T> writer(y + row * g.out_row(), end - row, g.out_row());
      while (row < end) {
        const int begin = int(row % height);
        const int count = int(std::min<int64_t>(height - begin, end - row));
        maker.make_rows(int(row / height), begin, begin + count, writer);
        row += count;
      }
    });
  });
}

// Treats global average pooling of a small plane as the mean of one long row, which vectorises
// better than many short rows.
Geometry flattened_if_pooled(Geometry g) {
  const bool pools = g.width.filter == Filter::box && g.out_plane() == 1;
  if (!pools || g.in_plane() > CpuTuning::kMaxFlattenedPlane) return g;
  g.width.max_taps = g.width.in = g.in_plane();
  g.width.step = g.width.in;
  g.depth = g.height = {};
  return simplified(g);
}

}  // namespace
}  // namespace opgraft::resize

namespace opgraft {

template <class T>
void Interpolate::cpu(Cpu ctx, In<T> x, Out<T> y) const {
  resize::for_each_part(*this, x, y, [&](const resize::Geometry& g, const T* from, T* to) {
    if (g.is_doubling()) return resize::run_doubling(ctx, g, from, to);
    resize::run(ctx, resize::flattened_if_pooled(g), from, to);
  });
}

template void Interpolate::cpu(Cpu, In<float>, Out<float>) const;
template void Interpolate::cpu(Cpu, In<half>, Out<half>) const;
template void Interpolate::cpu(Cpu, In<bfloat16>, Out<bfloat16>) const;

}  // namespace opgraft
