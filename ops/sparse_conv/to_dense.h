// The arguments of one call of sparse_to_dense, and the steps that both devices take. Each cell
// first learns its row, so that the output is then written once, in order.
#pragma once

#include <opgraft/atomic.h>
#include <opgraft/cpu.h>
#include <opgraft/cuda.h>

#include "geometry.h"

namespace opgraft::sparse {

template <class T>
struct Densification {
  const T* features;
  Indices<const int32_t> indices;
  Count count;
  Grid grid;
  int volume;  // The cells of one item of the batch.
  int channels;
  T* y;
  int32_t* rows;  // For each cell, its first row, or kMaxRows.

  OPGRAFT_HD int cells() const { return grid.batch * volume; }

  OPGRAFT_HD void clear(int cell) const { rows[cell] = kMaxRows; }

  OPGRAFT_HD void claim(int row) const {
    const int64_t cell = grid.cell_of(indices[row]);
    if (cell != kNone) atomic_min(rows[cell], row);
  }
};

template <class T>
void densify(const Cpu& ctx, const Densification<T>& p);
template <class T>
void densify(const Cuda& ctx, const Densification<T>& p);

}  // namespace opgraft::sparse
