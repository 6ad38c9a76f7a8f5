// Small parts for tuned CUDA kernels. Unlike opgraft.h, this needs nvcc.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <opgraft/cuda.h>
#include <opgraft/math.h>

#include <algorithm>

namespace opgraft {

inline constexpr int kWarp = 32;

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// The two sides of `Launch::starts_early`.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}
__device__ inline void wait_for_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

__device__ inline int warp_sum(int value) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(~0U, value);
#else
  for (int apart = kWarp / 2; apart > 0; apart /= 2) value += __shfl_xor_sync(~0U, value, apart);
  return value;
#endif
}

// Over the lanes up to and with this one.
template <class Int>
__device__ Int warp_running_sum(Int value) {
  for (int apart = 1; apart < kWarp; apart *= 2) {
    const Int earlier = __shfl_up_sync(~0U, value, apart);
    if (threadIdx.x % kWarp >= apart) value += earlier;
  }
  return value;
}

// `global + count` in one instruction. Given a plain sum, the compiler regroups the terms and
// spends three on each address.
template <class T>
__device__ T* advance(T* global, int count) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(global) : "r"(count), "n"(sizeof(T)));
  __builtin_assume(__isGlobal(global));
  return global;
}

// The same by `count` strides, in bytes.
template <class T>
__device__ T* advance_bytes(T* global, int count, int stride) {
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(global) : "r"(count), "r"(stride));
  __builtin_assume(__isGlobal(global));
  return global;
}

// Divides numbers below 2^31 by multiplying (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor(int value = 1) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    magic_ = unsigned((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  OPGRAFT_HD operator int() const { return value_; }
  __device__ int divide(int n) const { return int((__umulhi(n, magic_) + n) >> shift_); }

  // Takes the lowest digit, in this base, off `n`.
  __device__ int pop(int& n) const {
    const int whole = n;
    n = divide(n);
    return whole - n * value_;
  }

 private:
  int value_ = 1;
  int shift_ = 0;
  unsigned magic_ = 1;
};

// Elements in the widest load or store.
template <class T>
inline constexpr int kPack = 16 / sizeof(T);

// How many elements `pointer` lies past the start of a pack.
template <class T>
OPGRAFT_HD int misalignment(const T* pointer) {
  return int(reinterpret_cast<uintptr_t>(pointer) % 16 / sizeof(T));
}

// Whether every `stride`-th element from `data` on starts a pack.
template <class T>
bool starts_packs(const T* data, int stride) {
  return misalignment(data) == 0 && stride % kPack<T> == 0;
}

template <int N>
struct Values {
  float items[N];

  __device__ float& operator[](int i) { return items[i]; }
  __device__ float operator[](int i) const { return items[i]; }

  // NaN if any of them is.
  __device__ float total() const {
    float sum = items[0];
    for (int i = 1; i < N; ++i) sum += items[i];
    return sum;
  }

  __device__ Values operator*(float weight) const {
    Values product;
#pragma unroll
    for (int i = 0; i < N; ++i) product[i] = weight * items[i];
    return product;
  }
  __device__ void add(float weight, const Values& term) {
#pragma unroll
    for (int i = 0; i < N; ++i) items[i] += weight * term[i];
  }
};

// Packs go through uint4 and pairs of 16-bit values: element by element, the compiler would spend
// instructions on taking words apart and putting them together.
template <class T>
__device__ Values<kPack<T>> widen(uint4 pack) {
  const uint32_t words[] = {pack.x, pack.y, pack.z, pack.w};
  Values<kPack<T>> values;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      values[i] = bit_cast<float>(words[i]);
    } else if constexpr (std::is_same_v<T, half>) {
      const float2 pair = __half22float2(bit_cast<__half2_raw>(words[i]));
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    } else {
      values[2 * i] = bit_cast<float>(words[i] << 16);
      values[2 * i + 1] = bit_cast<float>(words[i] & 0xffff0000U);
    }
  }
  return values;
}

template <class T>
__device__ uint4 narrow(const Values<kPack<T>>& values) {
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, float>) {
      words[i] = bit_cast<uint32_t>(values[i]);
    } else if constexpr (std::is_same_v<T, half>) {
      words[i] = bit_cast<uint32_t>(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
    } else {
      words[i] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

template <class T>
__device__ uint4 load_pack(const T* from) {
  return __ldg(reinterpret_cast<const uint4*>(from));
}

template <class T>
__device__ void store_pack(T* to, const Values<kPack<T>>& values) {
  *reinterpret_cast<uint4*>(to) = narrow<T>(values);
}

template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<T*>(memory);
}

namespace detail {
inline constexpr int kClearThreads = 128;

template <class T>
__global__ void clear_kernel(T* data, int64_t count) {
  let_next_kernel_start();
  const int threads = gridDim.x * kClearThreads;
  for (int64_t i = blockIdx.x * kClearThreads + threadIdx.x; i < count; i += threads) data[i] = T{};
}
}  // namespace detail

// Unlike after a memset, the next kernel can start early, and the few threads leave it room.
template <class T>
void clear(const Cuda& ctx, T* data, int64_t count) {
  using detail::kClearThreads;
  const int64_t blocks = std::min<int64_t>(divide_up(count, kClearThreads), multiprocessors());
  ctx.launch({blocks, kClearThreads}, detail::clear_kernel<T>, data, count);
}

}  // namespace opgraft
