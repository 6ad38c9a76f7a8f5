// Small parts that the CUDA kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "geometry.h"

namespace opgraft::resize {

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

// Divides numbers below 2^31 with a multiplication.
class Divisor {
 public:
  Divisor(int value = 1) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = uint32_t((((uint64_t{1} << shift_) - value) << 32) / value + 1);
  }

  OPGRAFT_HD operator int() const { return value_; }

  // Returns the remainder and leaves the quotient in `number`.
  __device__ int peel(int& number) const {
    const int quotient = int((__umulhi(number, multiplier_) + number) >> shift_);
    const int remainder = number - quotient * value_;
    number = quotient;
    return remainder;
  }

 private:
  int value_;
  int shift_ = 0;
  uint32_t multiplier_;
};

template <int N>
struct Values {
  float items[N];

  __device__ float& operator[](int i) { return items[i]; }
  __device__ float operator[](int i) const { return items[i]; }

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

// The smallest part size that cuts `total` into as few parts as `most` does.
inline int even_part(int total, int most) { return divide_up(total, divide_up(total, most)); }

// The most inputs that `outputs` consecutive outputs read, edges not counted off.
inline int input_span(const Axis& axis, int outputs, int taps) {
  // A position may round the other way; in float, by more than one far along an axis.
  const int rounding = 1 + (axis.is_identity() ? 0 : axis.in >> 21);
  return int(std::ceil((outputs - 1) * axis.step)) + taps + rounding;
}

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// How many blocks the GPU runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads, size_t shared_bytes) {
  int each = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes));
  return std::max(each, 1) * multiprocessors();
}

}  // namespace opgraft::resize
