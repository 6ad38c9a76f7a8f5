// CUDA helpers that are not specific to sampling.
#pragma once

#include <opgraft/device.cuh>

#include "tuning.h"

namespace opgraft::grid_sample {

inline constexpr int kThreads = CudaTuning::kBlockThreads;

// For __launch_bounds__: Turing runs at most 1024 threads per multiprocessor.
constexpr OPGRAFT_HD int resident_blocks(int wanted) {
#if __CUDA_ARCH__ == 750
  return wanted < 1024 / kThreads ? wanted : 1024 / kThreads;
#else
  return wanted;
#endif
}

template <int N, class T>
bool is_aligned(const T* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(Pack<T, N>) == 0;
}

// Loads through the read-only data cache, which also lets the compiler move the load above stores.
template <int N, class T>
__device__ Pack<T, N> load(const T* source) {
  constexpr int kBytes = N * sizeof(T);
  using Narrow = std::conditional_t<kBytes == 2, uint16_t, uint32_t>;
  using Wide = std::conditional_t<kBytes == 8, uint2, uint4>;
  using Bits = std::conditional_t<kBytes <= 4, Narrow, Wide>;
  return bit_cast<Pack<T, N>>(__ldg(reinterpret_cast<const Bits*>(source)));
}

// Fast division by a divisor that is known only inside a kernel, for numbers below 2^13. The
// reciprocal is scaled up slightly, by more than its rounding error, so that the quotients are
// exact.
class SmallFastDivide {
 public:
  __device__ explicit SmallFastDivide(int value) : inverse_(invert(value)) {}
  __device__ int divide(int n) const { return int(__umulhi(2 * n, inverse_)); }

 private:
  __device__ static unsigned invert(int value) { return __fdividef(0x1.0001p31F, float(value)); }

  unsigned inverse_;
};

__device__ inline int warp_min(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_min_sync(~0U, value);
#else
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) {
    value = ::min(value, __shfl_xor_sync(~0U, value, lanes));
  }
  return value;
#endif
}

// A block-wide minimum of each value, returned to every thread. It has no trailing barrier, so a
// kernel may call it only once.
template <int Count>
__device__ void block_min(int (&values)[Count]) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ int warp_minima[Count][kWarps];
  for (int i = 0; i < Count; ++i) {
    const int least = warp_min(values[i]);
    if (threadIdx.x % kWarp == 0) warp_minima[i][threadIdx.x / kWarp] = least;
  }
  __syncthreads();
  for (int i = 0; i < Count; ++i) values[i] = warp_min(warp_minima[i][threadIdx.x % kWarps]);
}

}  // namespace opgraft::grid_sample
