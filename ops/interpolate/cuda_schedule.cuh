// The order in which a block of the reduce kernel reads input rows, and their weights. It is a flat
// list of steps, so that loads can be issued ahead across the ends of windows.
//
// An output row is "open" while its sum is being accumulated. With one open row, the list is simply
// one window after another. With antialiasing, each input row is in 2 or 4 windows. Keeping that
// many rows open means that each input is read only once.
#pragma once

#include "cuda_tools.cuh"

namespace opgraft::resize {

// A list is padded at its front to a whole number of batches of loads, by repeating its first step
// with the weight 0.
inline constexpr int kMaxBatch = CudaTuning::kReduceLoadsInFlightCubicPacked;

template <int kOpenRows>
struct alignas(16) Step {
  float weights[kOpenRows];  // For the open rows, oldest first.
  int offset;                // The offset of the input row in its plane.
  int advances;              // Whether, before this step, the oldest row closes and another opens.
};

// How many rows to keep open.
inline int window_overlap(const Geometry& g) {
  const Axis& height = g.height;
  // Each input must lie in the same number of windows, and no two of those may end together.
  const int overlap = height.filter == Filter::cubic ? 4 : 2;
  constexpr double kMinStep = 1.01;  // Above 1, with a margin for rounding.
  const bool is_regular = height.step > kMinStep && 2 * height.radius == overlap * height.step;
  return is_regular && g.depth.in == 1 && g.depth.max_taps == 1 ? overlap : 1;
}

// An upper bound on the number of steps for `rows` output rows.
template <int kOpenRows>
double max_steps(const Geometry& g, int rows) {
  return kMaxBatch + (kOpenRows == 1 ? double(rows) * g.depth.max_taps * g.height.max_taps
                                     : (rows + kOpenRows - 1) * g.height.step + 2);
}

// The whole block calls this to list the steps for the output rows [begin, end) of slice z. Returns
// the number of steps. A barrier must follow. Windows shorter than the longest are padded with the
// weight 0.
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

// The same for overlapping windows. The list starts after the last input of row `begin - 1`.
template <int kBatch, int kOpenRows>
__device__ int list_steps(const Geometry& g, int, int begin, int end, Step<kOpenRows>* steps) {
  const auto end_of = [&](int output) { return g.height.filter_window(output).end; };
  const int first_input = end_of(begin - 1);
  const int count = end_of(end - 1) - first_input;
  const int padding = -count & (kBatch - 1);
  for (int s = int(threadIdx.x) - padding; s < count; s += blockDim.x) {
    const int input = first_input + ::max(s, 0);
    int oldest = begin + ::max(int(float(s) * g.height.distance_scale) - 1, 0);  // A lower bound.
    while (end_of(oldest) <= input) ++oldest;

    Step<kOpenRows> step{{}, g.height.clamp(input) * g.in_row(), false};
    if (s >= 0) {
      step.advances = end_of(oldest - 1) == input;
#pragma unroll
      for (int k = 0; k < kOpenRows; ++k) {
        step.weights[k] = g.height.weight(g.height.filter_window(oldest + k), input);
      }
    }
    steps[padding + s] = step;
  }
  return padding + count;
}

}  // namespace opgraft::resize
