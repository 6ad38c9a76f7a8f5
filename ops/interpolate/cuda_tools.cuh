// Small parts that the CUDA kernels share.
#pragma once

#include <opgraft/device.cuh>

#include "geometry.h"

namespace opgraft::resize {

// The smallest part size that cuts `total` into as few parts as `most` does.
inline int even_part(int total, int most) { return divide_up(total, divide_up(total, most)); }

// The most inputs that `outputs` consecutive outputs read, edges not counted off.
inline int input_span(const Axis& axis, int outputs, int taps) {
  // A position may round the other way; in float, by more than one far along an axis.
  const int rounding = 1 + (axis.is_identity() ? 0 : axis.in >> 21);
  return int(std::ceil((outputs - 1) * axis.step)) + taps + rounding;
}

// How many blocks the GPU runs at once.
template <class Kernel>
int resident_blocks(Kernel kernel, int threads, size_t shared_bytes) {
  int each = 0;
  check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes));
  return std::max(each, 1) * multiprocessors();
}

}  // namespace opgraft::resize
