// Splits long rows into parts, one for each block of a cooperative launch.
//
// Up to a million elements, a pass over the data takes less time than a kernel launch. So one
// kernel makes all passes, with a grid-wide barrier between them.
#pragma once

#include <cooperative_groups.h>

#include <opgraft/device.cuh>

#include "workspace.h"

namespace opgraft::sorting {

class Parts {
 public:
  // At most one block runs on each SM, so that all can be resident. If there are too many rows for
  // that, each has a single part, and the blocks are independent.
  Parts(int rows, int length, bool may_split = true) : rows_(rows), length_(length) {
    const int most = may_split ? std::max(std::min(multiprocessors(), kMaxParts) / rows, 1) : 1;
    part_length_ = round_up(std::max(divide_up(length, most), CudaTuning::kMinPartLength), kWarp);
    per_row_ = divide_up(length, part_length_);
  }

  __device__ int length() const { return length_; }
  __device__ int part_length() const { return part_length_; }
  __device__ int per_row() const { return per_row_; }
  __device__ bool is_split() const { return per_row_ > 1; }

  // This block's row, its part of that row, and the positions in that part.
  __device__ int row() const { return blockIdx.x / per_row_; }
  __device__ int part() const { return blockIdx.x % per_row_; }
  __device__ int begin() const { return part() * part_length_; }
  __device__ int end() const { return begin() + ::min(part_length_, length_ - begin()); }

  // Waits for all blocks that work on this row, and makes their writes visible.
  __device__ void barrier() const {
    if (is_split()) {
      cooperative_groups::this_grid().sync();
    } else {
      __syncthreads();
    }
  }

  template <class... Parameters>
  void launch(const Cuda& ctx, int threads, void (*kernel)(Parts, Parameters...),
              Parameters... arguments) const {
    cudaLaunchAttribute cooperative{};
    cooperative.id = cudaLaunchAttributeCooperative;
    cooperative.val.cooperative = per_row_ > 1;
    const cudaLaunchConfig_t config{dim3(rows_ * per_row_), dim3(threads), 0,
                                    ctx.stream(),           &cooperative,  1};
    check_cuda(cudaLaunchKernelEx(&config, kernel, *this, arguments...));
  }

 private:
  int rows_;
  int length_;
  int part_length_;
  int per_row_;
};

}  // namespace opgraft::sorting
