// The first half of the reduce kernel: resizing along depth and height.
#pragma once

#include "cuda_schedule.cuh"

namespace opgraft::resize {

inline constexpr int kReducedRows = 8;

// Of a reduced row's column in shared memory. Each 32 columns start one bank further on, so that
// threads a power of two apart do not collide.
OPGRAFT_HD inline int reduced_index(int row, int column) {
  return row * 32 + column % 32U + column / 32U * (kReducedRows * 32 + 1);
}

// A thread's columns, one pack or every n-th element, and their sums for the open rows.
template <class T, bool kPacked, int kOpen>
struct ColumnSums {
  static constexpr int kCount = kPacked ? kPack<T> : 4;
  // Loads in flight. With that many sums, few threads fit on a multiprocessor, so each needs more.
  static constexpr int kBatch = kPacked && kOpen == 4 ? kLongestBatch : 4;

  struct Elements {
    T items[kCount];
  };
  using Loaded = std::conditional_t<kPacked, uint4, Elements>;

  int sources[kPacked ? 1 : kCount];  // The columns' offsets in x, without the row's.
  Values<kCount> sums[kOpen] = {};
  float totals[kOpen] = {};

  // Complete rows go to `reduced`, the one that is now oldest as `row`. Negative ones are dropped.
  __device__ void follow(const Step<kOpen>* steps, int count, const T* x, int row, float* reduced) {
    reduced += reduced_index(0, kPacked ? threadIdx.x * kCount : threadIdx.x);
    for (const Step<kOpen>* end = steps + count; steps < end; steps += kBatch) {
      Loaded batch[kBatch];
#pragma unroll
      for (int s = 0; s < kBatch; ++s) batch[s] = load(x, steps[s].offset);
#pragma unroll
      for (int s = 0; s < kBatch; ++s) {
        const Step<kOpen> step = steps[s];
        const Values<kCount> values = widened(batch[s]);
        if (step.advances) {
          store_oldest(row++, reduced);
          add<1>(step, values);
        } else if (kOpen > 1 || step.weights[0] != 0) {  // Padding would turn infinity into NaN.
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

  // The rows move up by kShift places on the way, which costs nothing.
  template <int kShift>
  __device__ void add(const Step<kOpen>& step, const Values<kCount>& values) {
#pragma unroll
    for (int k = 0; k < kOpen - kShift; ++k) {
      sums[k] = sums[k + kShift];
      sums[k].add(step.weights[k], values);
      totals[k] = totals[k + kShift] + step.weights[k];
    }
    if constexpr (kShift == 1) {
      sums[kOpen - 1] = values * step.weights[kOpen - 1];
      totals[kOpen - 1] = step.weights[kOpen - 1];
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
