// Wrappers for wgmma, Hopper's asynchronous warpgroup MMA, which needs sm_90a. The four warps of a
// warpgroup issue it together, each for 16 output channels. The weights and the sums are in
// registers, in the layouts of mma.cuh, and the columns are in shared memory.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft::deform::warpgroup {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kIsAvailable = true;
#else
inline constexpr bool kIsAvailable = false;
#endif

// The N of the instruction m64n96k16.
inline constexpr int kPixels = 96;
// That of m64n64k8, for TF32.
inline constexpr int kTf32Pixels = 64;

// The 128-byte swizzle repeats every 8 columns. The buffer must be aligned to that period.
inline constexpr int kSwizzleBytes = 1024;

// The shared-memory matrix descriptor of the columns.
__device__ inline uint64_t make_descriptor(const uint4* first_pack) {
  const uint64_t address = __cvta_generic_to_shared(first_pack) >> 4 & 0x3fff;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{kSwizzleBytes >> 4} << 32 | 1 << 16 | address;
}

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

__device__ inline void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_group() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` committed groups are still running.
template <int Pending>
__device__ void wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Call this after `wait_group`. The compiler assumes that the sums are ready as soon as a wgmma is
// issued, and might otherwise read them before the wait.
template <int N>
__device__ void fence_accumulators(float (&sums)[N][4]) {
  for (auto& four : sums) {
    for (float& sum : four) asm volatile("" : "+f"(sum)::"memory");
  }
}

// Call this before `fence`, so that the compiler has computed the operand by then.
__device__ inline void fence_operand(uint4& a) {
  asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// Makes this thread's stores to shared memory visible to wgmma.
__device__ inline void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int Registers>
__device__ void increase_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ void decrease_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace opgraft::deform::warpgroup
