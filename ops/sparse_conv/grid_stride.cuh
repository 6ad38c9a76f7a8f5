// Grid-stride loops, for kernels whose amount of work only the device knows.
#pragma once

#include <opgraft/device.cuh>

#include "tuning.h"

namespace opgraft::sparse {

// Enough blocks along x for `max_count` indices, but with y and z no more than fill the GPU once.
inline Launch grid_for(int64_t max_count, int y = 1, int z = 1) {
  constexpr int kThreads = MapTuning::kBlockThreads;
  const int64_t resident = multiprocessors() * MapTuning::kBlocksPerSm / (y * z);
  const int64_t x = std::max<int64_t>(std::min(divide_up(max_count, kThreads), resident), 1);
  return {{x, y, z}, kThreads, 0, kProgrammaticDependentLaunch};
}

// Every kernel of these ops starts with this, so that its launch overlaps the kernel before it.
__device__ inline void follow_previous_kernel() {
  pdl_launch_dependents();
  pdl_wait();
}

template <class Int, class Body>
__device__ void for_each_index(Int count, const Body& body) {
  const Int threads = Int(gridDim.x) * Int(blockDim.x);
  for (Int index = Int(blockIdx.x) * Int(blockDim.x) + Int(threadIdx.x); index < count;
       index += threads) {
    body(index);
  }
}

}  // namespace opgraft::sparse
