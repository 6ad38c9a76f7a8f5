// Lets one source compile with nvcc and without it.
#pragma once

// Whether CUDA kernels are part of the library. If they are in separate .cu files, the build must
// define this as 1 for the .cpp files too.
#ifndef OPGRAFT_CUDA
#ifdef __CUDACC__
#define OPGRAFT_CUDA 1
#else
#define OPGRAFT_CUDA 0
#endif
#endif

#ifdef __CUDACC__
#define OPGRAFT_HD __host__ __device__
#else
#define OPGRAFT_HD
#endif

// Enough of CUDA's syntax for a host compiler to parse a plain kernel, which it never calls.
// Kernels that use more belong inside `#ifdef __CUDACC__`.
#if !defined(__CUDACC__) && !defined(__global__)
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
#define __global__ inline
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
inline void __syncthreads() {}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
inline constexpr struct OpgraftThreadIndex {
  unsigned x, y, z;
} threadIdx{}, blockIdx{}, blockDim{}, gridDim{};
#endif
