// Records in the library's table which GPUs it has code for. Only the files that nvcc compiles see
// its list of targets, and they may hold kernels alone, so both register.h and cuda.h include this.
#pragma once

#include <initializer_list>

namespace opgraft::detail {

// It is weak, so that a program which defines no op can use the CUDA headers without our archive.
__attribute__((weak)) void register_cuda_architectures(
    std::initializer_list<int> versions) noexcept;

#ifdef __CUDA_ARCH_LIST__
__attribute__((constructor(200))) static void register_own_architectures() {
  if (register_cuda_architectures) register_cuda_architectures({__CUDA_ARCH_LIST__});
}
#endif

}  // namespace opgraft::detail
