// Moves a tile between global and shared memory in whole packs, however its rows are aligned. The
// trick is to give each element the same misalignment on both sides.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda_tools.cuh"

namespace opgraft::resize {

// The least pitch in shared memory for runs of `length` that lie `stride` apart in global memory.
template <class T>
int matching_pitch(int length, int stride) {
  return length + ((stride - length) & (kPack<T> - 1));
}

// `count` runs of `length` consecutive elements.
struct Runs {
  int count;
  int length;
  int from_stride;
  int to_stride;
};

// The whole block calls this. `copy_pack(to, from)` moves one aligned pack.
template <class T, class CopyPack>
__device__ void copy_runs(Runs runs, const T* from, T* to, const CopyPack& copy_pack) {
  if (runs.length == runs.from_stride && runs.length == runs.to_stride) {
    runs = {1, runs.count * runs.length, 0, 0};
  }
  // A team of threads for each run: the block, a warp, or for many short runs a quarter of one.
  const int warps = blockDim.x / 32;
  int team_size = blockDim.x;
  int teams = 1;
  int team = 0;
  if (runs.count >= warps) {
    const int shift = runs.count >= 2 * warps && runs.length < 32 * kPack<T> ? 3 : 5;
    team_size = 1 << shift;
    teams = blockDim.x >> shift;
    team = threadIdx.x >> shift;
  }
  const int member = threadIdx.x - team * team_size;

#pragma unroll 1
  for (int run = team; run < runs.count; run += teams) {
    const T* source = from + run * runs.from_stride;
    T* target = to + run * runs.to_stride;
    const int head = ::min(-misalignment(source) & (kPack<T> - 1), runs.length);
    const int tail = runs.length - ((runs.length - head) & (kPack<T> - 1));
#pragma unroll 1
    for (int at = head + member * kPack<T>; at < tail; at += team_size * kPack<T>) {
      copy_pack(target + at, source + at);
    }
    const bool in_head = member < head;
    const bool in_tail = tail + member < runs.length;
    const T early = in_head ? source[member] : T{};
    const T late = in_tail ? source[tail + member] : T{};
    if (in_head) target[member] = early;
    if (in_tail) target[tail + member] = late;
  }
}

// Starts the copy; `wait_for_fetches` ends it.
template <class T>
__device__ void fetch_runs(Runs runs, const T* global, T* shared) {
  copy_runs(runs, global, shared,
            [](T* to, const T* from) { __pipeline_memcpy_async(to, from, sizeof(uint4)); });
}

__device__ inline void wait_for_fetches() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

template <class T>
__device__ void flush_runs(Runs runs, const T* shared, T* global) {
  __syncthreads();
  copy_runs(runs, shared, global, [](T* to, const T* from) {
    *reinterpret_cast<uint4*>(to) = *reinterpret_cast<const uint4*>(from);
  });
}

}  // namespace opgraft::resize
