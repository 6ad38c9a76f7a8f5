// The order in which a block of the reduce kernel reads input rows, and their weights. As a flat
// list, it lets loads run ahead across the ends of windows.
//
// With one output row open at a time, the list is simply window after window. An antialiasing
// filter's windows overlap 2 or 4 deep; with that many rows open, each input is read only once.
#pragma once

#include "cuda_tools.cuh"

namespace opgraft::resize {

// A list is whole batches of loads. Its first step is repeated with weight 0 to make it so.
inline constexpr int kLongestBatch = 8;

template <int kOpen>
struct alignas(16) Step {
  float weights[kOpen];  // For the open rows, oldest first.
  int offset;            // Of the input row in its plane.
  int advances;          // Whether, before this step, the oldest row closes and another opens.
};

// How many rows to keep open.
inline int window_overlap(const Geometry& g) {
  const Axis& height = g.height;
  // Each input must lie in the same number of windows, and no two of those may end together.
  const int overlap = height.filter == Filter::cubic ? 4 : 2;
  const bool is_regular = height.step > 1.01 && 2 * height.radius == overlap * height.step;
  return is_regular && g.depth.in == 1 && g.depth.max_taps == 1 ? overlap : 1;
}

// At least the number of steps for `rows` outputs.
template <int kOpen>
double most_steps(const Geometry& g, int rows) {
  return kLongestBatch + (kOpen == 1 ? double(rows) * g.depth.max_taps * g.height.max_taps
                                     : (rows + kOpen - 1) * g.height.step + 2);
}

// The whole block lists the steps that complete rows [begin, end) of slice z, and gets their
// number. A barrier must follow. Windows shorter than the longest are padded with weight 0.
template <int kBatch>
__device__ int list_steps(const Geometry& g, int z, int begin, int end, Step<1>* steps) {
  const Window slices = g.depth.window(z);
  const int per_row = ::min(slices.end - slices.begin, g.depth.max_taps) * g.height.max_taps;
  const int count = (end - begin) * per_row;
  const int padding = -count & (kBatch - 1);
  for (int s = int(threadIdx.x) - padding; s < count; s += blockDim.x) {
    const int tap = ::max(s, 0) % per_row;
    const Window window = g.height.window(begin + ::max(s, 0) / per_row);
    const int slice = slices.begin + tap / g.height.max_taps;
    const int input = window.begin + tap % g.height.max_taps;
    const float weight = g.depth.weight(slices, slice) * g.height.weight(window, input);
    steps[padding + s] = {{s >= 0 && input < window.end ? weight : 0},
                          g.depth.clamp(slice) * g.in_slice() + g.height.clamp(input) * g.in_row(),
                          s >= 0 && tap == 0};
  }
  return padding + count;
}

// The same for overlapping windows, from where row `begin - 1` was complete.
template <int kBatch, int kOpen>
__device__ int list_steps(const Geometry& g, int, int begin, int end, Step<kOpen>* steps) {
  const auto end_of = [&](int output) { return g.height.filter_window(output).end; };
  const int first_input = end_of(begin - 1);
  const int count = end_of(end - 1) - first_input;
  const int padding = -count & (kBatch - 1);
  for (int s = int(threadIdx.x) - padding; s < count; s += blockDim.x) {
    const int input = first_input + ::max(s, 0);
    int oldest = begin + ::max(int(float(s) * g.height.squeeze) - 1, 0);  // Or a later one.
    while (end_of(oldest) <= input) ++oldest;

    Step<kOpen> step{{}, g.height.clamp(input) * g.in_row(), false};
    if (s >= 0) {
      step.advances = end_of(oldest - 1) == input;
#pragma unroll
      for (int k = 0; k < kOpen; ++k) {
        step.weights[k] = g.height.weight(g.height.filter_window(oldest + k), input);
      }
    }
    steps[padding + s] = step;
  }
  return padding + count;
}

}  // namespace opgraft::resize
