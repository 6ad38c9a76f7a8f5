// Wrappers for cp.async, the asynchronous copy from global to shared memory, from sm_80 on.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft {

// Starts copying a pack to the shared-memory address `to`. If the pack does not exist, it writes
// zeros and does not use `from`.
template <bool kKeepsInL1 = false>
__device__ void copy_async([[maybe_unused]] unsigned to, [[maybe_unused]] const void* from,
                           [[maybe_unused]] bool exists) {
#if __CUDA_ARCH__ >= 800
  const int bytes = exists ? int{sizeof(uint4)} : 0;
  if constexpr (kKeepsInL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
  }
#endif
}

// Makes a group of the copies that this thread has started since the last commit.
__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most the latest `kPendingGroups` groups of this thread are unfinished.
template <int kPendingGroups>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
#endif
}

}  // namespace opgraft
