// Hopper's asynchronous products, which only sm_90a has. Four warps make one together, each for 16
// outputs of its own. Weights and sums lie in registers as for mma.cuh, and columns in shared
// memory.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft::deform::warpgroup {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kIsAvailable = true;
#else
inline constexpr bool kIsAvailable = false;
#endif

inline constexpr int kSites = 96;

// Columns of 128 bytes, whose packs are permuted within blocks of this size and alignment.
inline constexpr int kSwizzleBytes = 1024;

__device__ inline uint64_t describe(const uint4* first_pack) {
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

// Starts to add a * b, where `b` is described. A batch of these stands between `open` and `commit`.
template <class T>
__device__ void multiply_add(float (&sums)[kSites / 8][4], uint4 a, uint64_t b) {
  static_assert(sizeof(T) == 2);
  if constexpr (std::is_same_v<T, half>) OPGRAFT_WGMMA("f16");
  if constexpr (std::is_same_v<T, bfloat16>) OPGRAFT_WGMMA("bf16");
}

#undef OPGRAFT_WGMMA
#undef OPGRAFT_16_SUMS
#undef OPGRAFT_4_SUMS

__device__ inline void open() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Batches>
__device__ void wait_for_all_but() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Batches) : "memory");
}

// Follows the wait, since the compiler takes sums to be ready as soon as they are started.
__device__ inline void pin(float (&sums)[kSites / 8][4]) {
  for (auto& four : sums) {
    for (float& sum : four) asm volatile("" : "+f"(sum)::"memory");
  }
}

// Lets the products see what this thread has stored.
__device__ inline void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int Registers>
__device__ void grow_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
__device__ void shrink_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace opgraft::deform::warpgroup
