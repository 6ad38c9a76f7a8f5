// Helpers that the CUDA kernels share.
#pragma once

#include <opgraft/device.cuh>

#include "geometry.h"

namespace opgraft::resize {

// Elements that are loaded one by one. Unlike a Pack, they need no more alignment than one has.
template <class T, int N>
struct Elements {
  T items[N];
};

// Whether the channels of each pixel are whole packs.
template <class T>
bool has_packed_pixels(const Geometry& g, const T* x, const T* y) {
  return is_pack_aligned(x, g.channels) && is_pack_aligned(y, g.channels);
}

// Cuts `total` into as few parts of at most `max_size` as possible, and returns the smallest size
// that does so. The parts are then nearly equal.
inline int even_part_size(int total, int max_size) {
  return divide_up(total, divide_up(total, max_size));
}

// An upper bound on the inputs that `outputs` consecutive outputs read, ignoring the edges.
inline int input_span(const Axis& axis, int outputs, int taps) {
  // Rounding can move a position by one input. In fp32, far along an axis, it can move it by more.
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
