// Wrappers for wgmma, Hopper's asynchronous warpgroup MMA, which needs sm_90a. The four warps of a
// warpgroup issue it together, each for 16 rows of A. The sums have the layout of mma.cuh.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft::warpgroup {

// Whether the code that is being compiled may issue wgmma.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kIsAvailable = true;
#else
inline constexpr bool kIsAvailable = false;
#endif

inline constexpr int kWarps = 4;

// The host cannot ask whether the GPU runs a kernel's sm_90a code. So a kernel that needs wgmma
// takes this as its launch bound, which is one thread in every other target's code.
constexpr int launch_bound(bool uses_wgmma, int threads) {
  return kIsAvailable || !uses_wgmma ? threads : 1;
}

template <class Kernel>
bool is_compiled_in(Kernel kernel) {
  cudaFuncAttributes code{};
  check_cuda(cudaFuncGetAttributes(&code, kernel));
  return code.maxThreadsPerBlock > 1;
}

// A matrix in shared memory has lines of 128 bytes along the depth, and pack `p` of line `i` is at
// `p ^ i % 8`. That swizzle repeats after this many bytes, and the matrix must be aligned to them.
inline constexpr int kSwizzleBytes = 1024;

// The descriptor of such a matrix, from its address in shared memory. Adding 1 moves it one pack
// along the depth.
__device__ inline uint64_t make_descriptor(unsigned address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return kSwizzle128 | uint64_t{kSwizzleBytes >> 4} << 32 | 1 << 16 | (address >> 4 & 0x3fff);
}

__device__ inline uint64_t make_descriptor(const void* first_pack) {
  return make_descriptor(unsigned(__cvta_generic_to_shared(first_pack)));
}

#define OPGRAFT_4_SUMS(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define OPGRAFT_16_SUMS(n) \
  OPGRAFT_4_SUMS(n), OPGRAFT_4_SUMS((n) + 1), OPGRAFT_4_SUMS((n) + 2), OPGRAFT_4_SUMS((n) + 3)
#define OPGRAFT_32_REGISTERS                                               \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPGRAFT_WGMMA_64(type)                                             \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type \
               " {" OPGRAFT_32_REGISTERS "}, %32, %33, 1, 1, 1, 0, 0;"     \
               : OPGRAFT_16_SUMS(0), OPGRAFT_16_SUMS(4)                    \
               : "l"(a), "l"(b))
#define OPGRAFT_WGMMA_128(type)                                                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type                      \
               " {" OPGRAFT_32_REGISTERS                                                         \
               ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, "                            \
               "%42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, "          \
               "%56, %57, %58, %59, %60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 0;"               \
               : OPGRAFT_16_SUMS(0), OPGRAFT_16_SUMS(4), OPGRAFT_16_SUMS(8), OPGRAFT_16_SUMS(12) \
               : "l"(a), "l"(b))

// Starts adding the product of 64 lines of `a` and 8 * N lines of `b` to `sums`, over two packs of
// the depth. Both are descriptors. Call `fence` before a group of these, and `commit_group` after
// it.
template <class T, int N>
__device__ void multiply_add(float (&sums)[N][4], uint64_t a, uint64_t b) {
  static_assert(sizeof(T) == 2 && (N == 8 || N == 16));
  if constexpr (std::is_same_v<T, half>) {
    if constexpr (N == 8) OPGRAFT_WGMMA_64("f16");
    if constexpr (N == 16) OPGRAFT_WGMMA_128("f16");
  } else {
    if constexpr (N == 8) OPGRAFT_WGMMA_64("bf16");
    if constexpr (N == 16) OPGRAFT_WGMMA_128("bf16");
  }
}

#undef OPGRAFT_WGMMA_128
#undef OPGRAFT_WGMMA_64
#undef OPGRAFT_32_REGISTERS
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

}  // namespace opgraft::warpgroup
