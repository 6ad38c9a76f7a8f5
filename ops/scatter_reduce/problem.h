// The arguments of one call, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>

#include "reduction.h"
#include "tuning.h"

namespace opgraft::reducing {

template <class... Index>
using TypesWithIndices =
    Types<Types<float, Index>..., Types<half, Index>..., Types<bfloat16, Index>...,
          Types<int32_t, Index>..., Types<int64_t, Index>...>;
using ReducedTypes = TypesWithIndices<int64_t, int32_t>;

// A scatter's indices, each of which selects one of `extent` positions along the output's axis.
struct Targets {
  Indices indices;
  int extent;
  bool wraps_negative;

  // Returns -1 for an index out of range.
  OPGRAFT_HD int operator[](int offset) const {
    int64_t index = indices[offset];
    index += wraps_negative && index < 0 ? extent : 0;
    return index >= 0 && index < extent ? int(index) : -1;
  }
};

// An axis of the source, or several merged ones. A cell is an element of the output.
struct Axis {
  int extent;
  int index_stride;  // 0 if the index is broadcast.
  int cell_stride;   // 0 for the axis that the index selects along.
};

template <class T>
struct ScatterProblem {
  const T* x;
  const T* src;
  T* y;
  Targets targets;
  Reduction reduction;
  int cells;
  int elements;  // Of the source.
  int indices;
  int length;  // The source's extent along `dim`.
  int inner;   // The output's stride along `dim`.
  bool sorts_rows;
  bool may_list_rows;  // Whether the workspace has room for the lists of listed_rows.cuh.
  int rank;
  Axis axes[OPGRAFT_MAX_RANK];  // The innermost comes first.
};

// A range of rows, counted through all batches.
struct Span {
  int begin;
  int end;

  OPGRAFT_HD int size() const { return end - begin; }
};

// Reduces ranges of the rows of src [batches, rows, channels] to y [batches, segments, channels].
template <class T>
struct SegmentProblem {
  const T* src;
  Indices indptr;    // [batches, segments + 1].
  const int* order;  // If not null, `indptr` points into this list of rows.
  const T* x;        // What an empty segment keeps. If null, it is 0.
  T* y;
  Reduction reduction;
  int batches;
  int rows;
  int segments;
  int channels;

  // The first row of a segment, clamped to the rows of its batch.
  OPGRAFT_HD int start(int batch, int segment) const {
    const int64_t row = indptr[int64_t{batch} * (segments + 1) + segment];
    return batch * rows + int(row < 0 ? 0 : row > rows ? rows : row);
  }

  // `segment` counts through all batches. A range that runs backwards is empty.
  OPGRAFT_HD Span span(int segment) const {
    const int batch = batches == 1 ? 0 : segment / segments;
    const int begin = start(batch, segment - batch * segments);
    const int end = start(batch, segment - batch * segments + 1);
    return {begin, end < begin ? begin : end};
  }
};

template <class T>
void scatter(const Cpu& ctx, const ScatterProblem<T>& p);
template <class T>
void scatter(const Cuda& ctx, const ScatterProblem<T>& p);
template <class T>
void reduce_segments(const Cpu& ctx, const SegmentProblem<T>& p);
template <class T>
void reduce_segments(const Cuda& ctx, const SegmentProblem<T>& p);

// Reserves the workspace of `reduce_segments` on CUDA: a flag and a row of totals for each chunk.
inline void reserve_segments(Rule& r, Condition is_needed, Dim elements) {
  const Dim totals = select(is_needed, elements / CudaTuning::kChunkRows, 0);
  r.scratch<bool>(totals);
  r.scratch<int64_t>(totals);
}

}  // namespace opgraft::reducing
