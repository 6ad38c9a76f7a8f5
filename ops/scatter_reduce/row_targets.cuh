// Where each row goes in a scatter of whole rows.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::reducing {

// The rows of the source and of the output are both counted through all batches.
struct RowTargets {
  template <class T>
  explicit RowTargets(const ScatterProblem<T>& p)
      : targets(p.targets),
        indices(p.indices),
        length(p.length),
        rows(p.elements / p.inner),
        segments(p.cells / p.inner) {}

  // Returns `segments` for an index out of range.
  __device__ int operator[](int row) const {
    const int batch = length.divide(row);
    const int target = targets[indices.divmod(row)];
    return target < 0 ? segments : batch * targets.extent + target;
  }

  Targets targets;
  FastDivmod indices;
  FastDivmod length;
  int rows;
  int segments;  // The rows of the output.
};

}  // namespace opgraft::reducing
