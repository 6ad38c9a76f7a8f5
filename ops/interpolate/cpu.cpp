// The CPU kernel makes one output row at a time, in float, from buffers that stay in the cache.
// Resizing along the width is the dear step, so it runs on whichever side has fewer rows.
#include <memory>
#include <utility>

#include "cpu_blend.h"
#include "cpu_row.h"

namespace opgraft::resize {
namespace {

constexpr int kCachedRows = 4;
constexpr int kTermsPerBlend = 64;
constexpr int64_t kElementsPerTask = 1 << 17;

// Rows of floats, each on a cache line of its own and followed by RowResizer's slack.
class RowBuffers {
 public:
  RowBuffers(int rows, int64_t length)
      : pitch_((length + RowResizer::kSlack + kLine - 1) / kLine * kLine),
        storage_(rows * pitch_ + kLine) {
    void* start = storage_.data();
    size_t bytes = storage_.size() * sizeof(float);
    first_ = static_cast<float*>(std::align(kLine * sizeof(float), 0, start, bytes));
  }

  float* operator[](int row) const { return first_ + row * pitch_; }

 private:
  static constexpr int64_t kLine = 16;

  int64_t pitch_;
  std::vector<float> storage_;
  float* first_;
};

struct Tables {
  WeightTable depth;
  WeightTable height;
  RowResizer resize_row;
};

// The work of one task.
template <class T>
class RowMaker {
 public:
  RowMaker(const Geometry& g, const Tables& tables, const T* x)
      : g_(g),
        tables_(tables),
        x_(x),
        resizes_first_(g.height.max_taps == 1 ||
                       (g.height.max_taps <= kCachedRows && g.height.out > g.height.in)),
        blended_(g.depth.max_taps * int64_t{g.height.max_taps} > kTermsPerBlend ? 3 : 1,
                 g.in_row()),
        resized_(resizes_first_ ? g.height.max_taps : 1, g.out_row()) {}

  void make_rows(int slice, int begin, int end, T* out) {
    plane_ = x_ + int64_t{slice / g_.depth.out} * g_.in_plane();
    slices_ = tables_.depth[slice % g_.depth.out];
    next_row_ = 0;
    for (int y = begin; y < end; ++y, out += g_.out_row()) {
      resizes_first_ ? resize_then_blend(y, out) : blend_then_resize(y, out);
    }
  }

 private:
  static constexpr float kOne = 1;

  // Neighbouring outputs share input rows, so the last few stay, already resized.
  void resize_then_blend(int y, T* out) {
    const auto [begin, count, weights] = tables_.height[y];
    const int slot_mask = g_.height.max_taps - 1;
    Term<float> terms[kCachedRows];
    for (int k = 0; k < count; ++k) {
      const int row = begin + k;
      float* resized = resized_[row & slot_mask];
      if (row >= next_row_) tables_.resize_row(blend_inputs({row, 1, &kOne}), resized);
      terms[k] = {resized, weights[k]};
    }
    next_row_ = begin + count;
    blend(terms, count, g_.out_row(), out);
  }

  void blend_then_resize(int y, T* out) {
    tables_.resize_row(blend_inputs(tables_.height[y]), resized_[0]);
    const Term<float> copy{resized_[0], 1};
    blend(&copy, 1, g_.out_row(), out);
  }

  // The weighted sum of `rows` over the current slices.
  const float* blend_inputs(const WeightTable::Entry& rows) {
    const int64_t length = g_.in_row();
    const T* first = plane_ + int64_t{slices_.begin} * g_.in_slice() + rows.begin * length;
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

  float* add_terms(const Term<T>* terms, int count, const float* sum) {
    float* part = blended_[sum ? 2 : 0];
    blend(terms, count, g_.in_row(), part);
    if (!sum) return part;
    float* total = blended_[sum == blended_[0] ? 1 : 0];
    const Term<float> both[] = {{sum, 1}, {part, 1}};
    blend(both, 2, g_.in_row(), total);
    return total;
  }

  const Geometry& g_;
  const Tables& tables_;
  const T* x_;
  bool resizes_first_;
  RowBuffers blended_;
  RowBuffers resized_;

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
  // A task starts with no rows cached, so it needs enough of them to make up for that.
  const int64_t fewest_rows = g.height.out > g.height.in ? 32 : 4;
  const int64_t grain = std::max(fewest_rows, kElementsPerTask * rows / elements);

  ctx.parallel_for(rows, grain, [&](int64_t row, int64_t end) {
    RowMaker<T> maker(g, tables, x);
    while (row < end) {
      const int begin = int(row % height);
      const int count = int(std::min<int64_t>(height - begin, end - row));
      maker.make_rows(int(row / height), begin, begin + count, y + row * g.out_row());
      row += count;
    }
  });
}

}  // namespace
}  // namespace opgraft::resize

namespace opgraft {

template <class T>
void Interpolate::cpu(Cpu ctx, In<T> x, Out<T> y) const {
  resize::for_each_part(*this, x, y, [&](const resize::Geometry& g, const T* from, T* to) {
    resize::run(ctx, g, from, to);
  });
}

template void Interpolate::cpu(Cpu, In<float>, Out<float>) const;
template void Interpolate::cpu(Cpu, In<half>, Out<half>) const;
template void Interpolate::cpu(Cpu, In<bfloat16>, Out<bfloat16>) const;

}  // namespace opgraft
