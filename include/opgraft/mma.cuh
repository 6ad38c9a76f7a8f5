// Wrappers for mma.sync and ldmatrix, from sm_80 on. One mma multiplies 16 rows of A by 8 columns
// of B, over a depth of 32 bytes. Counted in 32-bit words, the fragments have the same layout for
// every element type.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft {

#define OPGRAFT_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y))

template <class T>
__device__ void mma(float (&sums)[4], uint4 a, uint2 b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, half>) OPGRAFT_MMA("m16n8k16", "f16");
  if constexpr (std::is_same_v<T, bfloat16>) OPGRAFT_MMA("m16n8k16", "bf16");
  if constexpr (std::is_same_v<T, float>) OPGRAFT_MMA("m16n8k8", "tf32");
#endif
}

#undef OPGRAFT_MMA

// Rounds to TF32. The tensor cores truncate the lowest 13 bits of a float, so this adds half a TF32
// ulp first.
__device__ inline uint32_t tf32_rounded(uint32_t bits) {
  const float unit = bit_cast<float>(bits & 0xff800000U);
  return bit_cast<uint32_t>(fmaf(unit, 0x1p-11F, bit_cast<float>(bits)));
}

// The residual of that rounding. For an infinity it is NaN.
__device__ inline uint32_t tf32_residual(uint32_t bits) {
  const float head = bit_cast<float>(tf32_rounded(bits) & 0xffffe000U);
  return bit_cast<uint32_t>(bit_cast<float>(bits) - head);
}

// Adds a * b to `sums`. 3xTF32 reaches fp32's accuracy by splitting each operand into a TF32 number
// and its residual, and making three products.
template <class T, bool k3xTf32>
__device__ void multiply_add(float (&sums)[4], uint4 a, uint2 b) {
  if constexpr (sizeof(T) == 2) return mma<T>(sums, a, b);
  const uint4 a_head{tf32_rounded(a.x), tf32_rounded(a.y), tf32_rounded(a.z), tf32_rounded(a.w)};
  const uint2 b_head{tf32_rounded(b.x), tf32_rounded(b.y)};
  if constexpr (!k3xTf32) return mma<T>(sums, a_head, b_head);
  // The tensor cores round sums towards 0, so the long accumulation uses ordinary fp32 additions.
  float part[4] = {};
  mma<T>(part, {tf32_residual(a.x), tf32_residual(a.y), tf32_residual(a.z), tf32_residual(a.w)},
         b_head);
  mma<T>(part, a_head, {tf32_residual(b.x), tf32_residual(b.y)});
  mma<T>(part, a_head, b_head);
  for (int i = 0; i < 4; ++i) sums[i] += part[i];
}

// ldmatrix: loads four matrices of 8 rows by 16 bytes. Each lane gives the address of one row.
__device__ inline uint4 load_matrices([[maybe_unused]] const uint4* row) {
  uint4 words{};
#if __CUDA_ARCH__ >= 800
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(unsigned(__cvta_generic_to_shared(row))));
#endif
  return words;
}

}  // namespace opgraft
