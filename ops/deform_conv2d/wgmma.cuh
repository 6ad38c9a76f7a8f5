// The wgmma instructions of the deformable convolution. Each warp has 16 output channels. The
// weights and the sums are in registers, in the layouts of mma.cuh, and the columns are in shared
// memory.
#pragma once

#include <opgraft/wgmma.cuh>

namespace opgraft::deform::warpgroup {

using namespace opgraft::warpgroup;

// The N of the instruction m64n96k16.
inline constexpr int kPixels = 96;
// That of m64n64k8, for TF32.
inline constexpr int kTf32Pixels = 64;

#define OPGRAFT_4_SUMS(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define OPGRAFT_16_SUMS(n) \
  OPGRAFT_4_SUMS(n), OPGRAFT_4_SUMS((n) + 1), OPGRAFT_4_SUMS((n) + 2), OPGRAFT_4_SUMS((n) + 3)
#define OPGRAFT_WGMMA(type)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n96k16.f32." type "." type                \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "   \
               "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "   \
               "%44, %45, %46, %47}, {%48, %49, %50, %51}, %52, 1, 1, 1, 0;"              \
               : OPGRAFT_16_SUMS(0), OPGRAFT_16_SUMS(4), OPGRAFT_16_SUMS(8)               \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))

// Starts adding a * b to `sums`, where `b` is a matrix descriptor. Call `fence` before a group of
// these, and `commit_group` after it.
template <class T>
__device__ void multiply_add(float (&sums)[kPixels / 8][4], uint4 a, uint64_t b) {
  static_assert(sizeof(T) == 2);
  if constexpr (std::is_same_v<T, half>) OPGRAFT_WGMMA("f16");
  if constexpr (std::is_same_v<T, bfloat16>) OPGRAFT_WGMMA("bf16");
}

// The same in TF32. Without `kAdds`, the product replaces the sums.
template <bool kAdds = true>
__device__ void multiply_add_tf32(float (&sums)[kTf32Pixels / 8][4], uint4 a, uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32"
      " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
      "%30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1;"
      : OPGRAFT_16_SUMS(0), OPGRAFT_16_SUMS(4)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{kAdds}));
}

#undef OPGRAFT_WGMMA
#undef OPGRAFT_16_SUMS
#undef OPGRAFT_4_SUMS

}  // namespace opgraft::deform::warpgroup
