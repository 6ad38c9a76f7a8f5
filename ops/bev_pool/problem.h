// The arguments of one call, shared by the CPU and CUDA kernels. A point or a cell whose index is
// out of range is skipped.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/math.h>

namespace opgraft::bev {

// The range of points that belong to one cell.
struct Interval {
  int begin;
  int end;
};

// A point's index into `depth` and its row of `features`. A skipped point has the row -1.
struct Point {
  int depth;
  int row;
};

template <class T, class Index>
struct Problem {
  const T* depth;
  const T* features;
  const Index* ranks_depth;
  const Index* ranks_feat;
  const Index* ranks_bev;
  const Index* starts;
  const Index* lengths;
  T* y;
  int depths;
  int rows;
  int channels;
  int points;
  int intervals;
  int cells;

  // Clamped to the points that exist. An invalid interval is empty.
  OPGRAFT_HD Interval span(int index) const {
    const Index begin = starts[index];
    const Index length = lengths[index];
    if (begin < 0 || begin >= points || length <= 0) return {};
    return {int(begin), length < points - begin ? int(begin + length) : points};
  }

  // The cell of the point `index`, or -1 if it is outside the grid.
  OPGRAFT_HD int cell_at(int index) const {
    const Index cell = ranks_bev[index];
    return cell >= 0 && cell < cells ? int(cell) : -1;
  }

  OPGRAFT_HD int cell_of(const Interval& span) const {
    return span.begin < span.end ? cell_at(span.begin) : -1;
  }

  OPGRAFT_HD Point point(int index) const {
    const Index at = ranks_depth[index];
    const Index row = ranks_feat[index];
    return at >= 0 && at < depths && row >= 0 && row < rows ? Point{int(at), int(row)}
                                                            : Point{0, -1};
  }

  OPGRAFT_HD void pool_channel(const Interval& span, int cell, int channel) const {
    float sum = 0;
    for (int index = span.begin; index < span.end; ++index) {
      const Point at = point(index);
      if (at.row >= 0) sum += depth[at.depth] * features[int64_t{at.row} * channels + channel];
    }
    y[int64_t{cell} * channels + channel] = sum;
  }
};

template <class T, class Index>
void pool(const Cpu& ctx, const Problem<T, Index>& p);
template <class T, class Index>
void pool(const Cuda& ctx, const Problem<T, Index>& p);

}  // namespace opgraft::bev
