// Copies a tile between global and shared memory in 16-byte packs, however its rows are aligned.
// This works because the layout in shared memory gives each element the same misalignment that it
// has in global memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda_tools.cuh"

namespace opgraft::resize {

// The smallest pitch in shared memory that preserves the misalignment of rows of `length` elements
// that are `stride` apart in global memory.
template <class T>
int matching_pitch(int length, int stride) {
  return length + ((stride - length) & (kPack<T> - 1));
}

// A strided 2-D copy: `count` rows of `length` consecutive elements.
struct Copy2d {
  int count;
  int length;
  int from_stride;
  int to_stride;
};

// The whole block calls this. `copy_pack(to, from)` moves one aligned pack.
template <class T, class CopyPack>
__device__ void copy_rows(Copy2d copy, const T* from, T* to, const CopyPack& copy_pack) {
  if (copy.length == copy.from_stride && copy.length == copy.to_stride) {
    copy = {1, copy.count * copy.length, 0, 0};
  }
  // Each row is copied by a team of threads: the whole block, a warp, or part of a warp if there
  // are many short rows.
  const int warps = blockDim.x / kWarp;
  int team_size = blockDim.x;
  int teams = 1;
  int team = 0;
  if (copy.count >= warps) {
    constexpr int kWarpLog2 = 5;
    const int shift =
        copy.count >= CudaTuning::kManyCopyRowsPerWarp * warps && copy.length < kWarp * kPack<T>
            ? CudaTuning::kSmallCopyTeamLog2
            : kWarpLog2;
    team_size = 1 << shift;
    teams = blockDim.x >> shift;
    team = threadIdx.x >> shift;
  }
  const int member = threadIdx.x - team * team_size;

#pragma unroll 1
  for (int row = team; row < copy.count; row += teams) {
    const T* source = from + row * copy.from_stride;
    T* target = to + row * copy.to_stride;
    const int head = ::min(-misalignment(source) & (kPack<T> - 1), copy.length);
    const int tail = copy.length - ((copy.length - head) & (kPack<T> - 1));
#pragma unroll 1
    for (int at = head + member * kPack<T>; at < tail; at += team_size * kPack<T>) {
      copy_pack(target + at, source + at);
    }
    const bool in_head = member < head;
    const bool in_tail = tail + member < copy.length;
    const T head_value = in_head ? source[member] : T{};
    const T tail_value = in_tail ? source[tail + member] : T{};
    if (in_head) target[member] = head_value;
    if (in_tail) target[tail + member] = tail_value;
  }
}

// Starts an asynchronous copy (cp.async) to shared memory. `wait_for_fetches` completes it.
template <class T>
__device__ void fetch_rows(Copy2d copy, const T* global, T* shared) {
  copy_rows(copy, global, shared,
            [](T* to, const T* from) { __pipeline_memcpy_async(to, from, sizeof(uint4)); });
}

__device__ inline void wait_for_fetches() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

template <class T>
__device__ void store_rows(Copy2d copy, const T* shared, T* global) {
  __syncthreads();
  copy_rows(copy, shared, global, [](T* to, const T* from) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  });
}

}  // namespace opgraft::resize
