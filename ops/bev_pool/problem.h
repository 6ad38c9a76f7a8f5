// One call as the kernels see it. Whatever points outside its tensor is left out.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>
#include <opgraft/math.h>

namespace opgraft::bev {

// The points of one cell.
struct Interval {
  int begin;
  int end;
};

// A point that is left out has the row -1.
struct Point {
  int depth;
  int row;
};

template <class T>
struct Problem {
  const T* depth;
  const T* features;
  Indices ranks_depth;
  Indices ranks_feat;
  Indices ranks_bev;
  Indices starts;
  Indices lengths;
  T* y;
  int depths;
  int rows;
  int channels;
  int points;
  int intervals;
  int cells;

  OPGRAFT_HD Interval span(int index) const {
    const int64_t begin = starts[index];
    const int64_t length = lengths[index];
    if (begin < 0 || begin >= points || length <= 0) return {};
    return {int(begin), length < points - begin ? int(begin + length) : points};
  }

  OPGRAFT_HD int cell_of(const Interval& span) const {
    const int64_t cell = span.begin < span.end ? ranks_bev[span.begin] : -1;
    return cell >= 0 && cell < cells ? int(cell) : -1;
  }

  OPGRAFT_HD Point point(int index) const {
    const int64_t at = ranks_depth[index];
    const int64_t row = ranks_feat[index];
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

template <class T>
void pool(const Cpu& ctx, const Problem<T>& p);
template <class T>
void pool(const Cuda& ctx, const Problem<T>& p);

}  // namespace opgraft::bev
