// The CPU kernels. Both combine the terms of an output in the order of the source.
#include <algorithm>

#include "problem.h"

namespace opgraft::reducing {
namespace {

// Adds the elements of the source's innermost axis that start at `first`.
template <class T, class Combine>
void scatter_line(const ScatterProblem<T>& p, int first, Accumulator<T>* totals, int* counts,
                  Combine combine) {
  const Axis line = p.axes[0];
  int offset = 0;
  int start = 0;
  for (int axis = 1, rest = first / line.extent; axis < p.rank; rest /= p.axes[axis++].extent) {
    offset += rest % p.axes[axis].extent * p.axes[axis].index_stride;
    start += rest % p.axes[axis].extent * p.axes[axis].cell_stride;
  }
  const auto add = [&](int cell, int i) {
    totals[cell] = combine(totals[cell], Accumulator<T>(p.src[first + i]));
    ++counts[cell];
  };
  if (line.index_stride == 0 && line.cell_stride == 1) {  // This loop can be vectorised.
    const int target = p.targets[offset];
    if (target < 0) return;
    start += target * p.inner;
    for (int i = 0; i < line.extent; ++i) add(start + i, i);
    return;
  }
  for (int i = 0; i < line.extent; ++i) {
    const int target = p.targets[offset + i * line.index_stride];
    if (target >= 0) add(start + target * p.inner + i * line.cell_stride, i);
  }
}

template <class T>
void reduce_segment(const SegmentProblem<T>& p, int segment) {
  using A = Accumulator<T>;
  const Span span = p.span(segment);
  for (int first = 0; first < p.channels; first += CpuTuning::kChannelsPerPass) {
    const int count = std::min(CpuTuning::kChannelsPerPass, p.channels - first);
    A totals[CpuTuning::kChannelsPerPass];
    std::fill_n(totals, count, p.reduction.template identity<A>());
    p.reduction.template with_combiner<A>([&](auto combine) {
      for (int64_t row = span.begin; row < span.end; ++row) {
        const T* terms = p.src + row * p.channels + first;
        for (int i = 0; i < count; ++i) totals[i] = combine(totals[i], A(terms[i]));
      }
    });
    T* y = p.y + int64_t{segment} * p.channels + first;
    std::fill_n(y, count, T{});
    for (int i = 0; i < count && span.size() > 0; ++i) {
      p.reduction.template finish<1>(totals + i, span.size(), y + i);
    }
  }
}

}  // namespace

template <class T>
void scatter(const Cpu& ctx, const ScatterProblem<T>& p) {
  using A = Accumulator<T>;
  A* totals = ctx.scratch<A>(p.cells);
  int* counts = ctx.scratch<int>(p.cells);
  std::fill_n(totals, p.cells, p.reduction.template identity<A>());
  std::fill_n(counts, p.cells, 0);
  p.reduction.template with_combiner<A>([&](auto combine) {
    for (int first = 0; first < p.elements; first += p.axes[0].extent) {
      scatter_line(p, first, totals, counts, combine);
    }
  });
  ctx.parallel_for(p.cells, CpuTuning::kElementsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      p.y[i] = p.x[i];
      if (counts[i] > 0) p.reduction.template finish<1>(totals + i, counts[i], p.y + i);
    }
  });
}

template <class T>
void reduce_segments(const Cpu& ctx, const SegmentProblem<T>& p) {
  const int per_segment = std::max(p.rows / p.segments, 1) * p.channels;
  const int64_t grain = divide_up(CpuTuning::kElementsPerTask, per_segment);
  ctx.parallel_for(int64_t{p.batches} * p.segments, grain, [&](int64_t begin, int64_t end) {
    for (int64_t segment = begin; segment < end; ++segment) reduce_segment(p, int(segment));
  });
}

template void scatter(const Cpu&, const ScatterProblem<float>&);
template void scatter(const Cpu&, const ScatterProblem<half>&);
template void scatter(const Cpu&, const ScatterProblem<bfloat16>&);
template void scatter(const Cpu&, const ScatterProblem<int32_t>&);
template void scatter(const Cpu&, const ScatterProblem<int64_t>&);
template void reduce_segments(const Cpu&, const SegmentProblem<float>&);
template void reduce_segments(const Cpu&, const SegmentProblem<half>&);
template void reduce_segments(const Cpu&, const SegmentProblem<bfloat16>&);
template void reduce_segments(const Cpu&, const SegmentProblem<int32_t>&);
template void reduce_segments(const Cpu&, const SegmentProblem<int64_t>&);

}  // namespace opgraft::reducing
