// The vertical pass of the reduce kernel: resizing along depth and height.
#pragma once

#include "cuda_schedule.cuh"

namespace opgraft::resize {

inline constexpr int kReducedRows = CudaTuning::kReducedRows;

// The index in shared memory of a column of a reduced row. One word of padding after every 32
// columns avoids bank conflicts between threads whose columns are a power of two apart.
OPGRAFT_HD inline int reduced_index(int row, int column) {
  return row * 32 + column % 32U + column / 32U * (kReducedRows * 32 + 1);
}

// A thread's columns and their running sums for the open output rows. The columns are one pack if
// `kPacked`, and otherwise are blockDim.x apart.
template <class T, bool kPacked, int kOpenRows>
struct ColumnSums {
  static constexpr int kCount = kPacked ? kPack<T> : CudaTuning::kReduceColumnsUnpacked;
  // The rows that are loaded together.
  static constexpr int kBatch = kPacked && kOpenRows == 4
                                    ? CudaTuning::kReduceLoadsInFlightCubicPacked
                                    : CudaTuning::kReduceLoadsInFlight;
  static_assert(kBatch <= kMaxBatch);

  using Loaded = std::conditional_t<kPacked, uint4, Elements<T, kCount>>;

  int sources[kPacked ? 1 : kCount];  // The columns' offsets in x, without the row's.
  Values<kCount> sums[kOpenRows] = {};
  float totals[kOpenRows] = {};

  // Runs through the steps, and stores each completed row in `reduced`. `row` is the index there of
  // the oldest open row. Rows with a negative index are discarded.
  __device__ void accumulate(const Step<kOpenRows>* steps, int count, const T* x, int row,
                             float* reduced) {
    reduced += reduced_index(0, kPacked ? threadIdx.x * kCount : threadIdx.x);
    for (const Step<kOpenRows>* end = steps + count; steps < end; steps += kBatch) {
      Loaded batch[kBatch];
#pragma unroll
      for (int s = 0; s < kBatch; ++s) batch[s] = load(x, steps[s].offset);
#pragma unroll
      for (int s = 0; s < kBatch; ++s) {
        const Step<kOpenRows> step = steps[s];
        const Values<kCount> values = widened(batch[s]);
        if (step.advances) {
          store_oldest(row++, reduced);
          add<1>(step, values);
        } else if (kOpenRows > 1 || step.weights[0] != 0) {  // Skips padding: 0 * infinity is NaN.
          add<0>(step, values);
        }
      }
    }
    store_oldest(row, reduced);
  }

 private:
  __device__ Loaded load(const T* x, int offset) const {
    if constexpr (kPacked) {
      return load_pack(x + unsigned(offset + sources[0]));
    } else {
      Loaded values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values.items[i] = x[unsigned(offset + sources[i])];
      return values;
    }
  }

  __device__ static Values<kCount> widened(const Loaded& loaded) {
    if constexpr (kPacked) {
      return widen<T>(loaded);
    } else {
      Values<kCount> values;
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] = loaded.items[i];
      return values;
    }
  }

  // Adds a step to the open rows, and moves them down by kShift slots. The move is free, since each
  // multiply-add just writes to a different register.
  template <int kShift>
  __device__ void add(const Step<kOpenRows>& step, const Values<kCount>& values) {
#pragma unroll
    for (int k = 0; k < kOpenRows - kShift; ++k) {
      sums[k] = sums[k + kShift];
      sums[k].add(step.weights[k], values);
      totals[k] = totals[k + kShift] + step.weights[k];
    }
    if constexpr (kShift == 1) {
      sums[kOpenRows - 1] = values * step.weights[kOpenRows - 1];
      totals[kOpenRows - 1] = step.weights[kOpenRows - 1];
    }
  }

  __device__ void store_oldest(int row, float* reduced) const {
    if (row < 0) return;
    const Values<kCount> means = sums[0] * __fdividef(1, totals[0]);
    const int stride = kPacked ? 1 : reduced_index(0, blockDim.x);
#pragma unroll
    for (int i = 0; i < kCount; ++i) reduced[reduced_index(row, 0) + i * stride] = means[i];
  }
};

}  // namespace opgraft::resize
