// The four taps of one sampling point, in the form that the CUDA kernels load them.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::attention {

// The values of a level that sampling needs, precomputed. The arrays are width first.
struct alignas(16) LevelGeometry {
  float extents[2];
  int last_windows[2];  // The last position at which a 2x2 window can start.
  int start;
  int row;  // The pixels from one row to the next.
  // Multiplies the weights. It is 1, or NaN if the level is too small for a 2x2 window, which sends
  // the item to the slow path in `Accumulator::store`. For an empty level it is 0: TensorRT's
  // builder times a plugin on zeros, and would choose its type by the speed of the slow path.
  float weight_factor;
  int index;  // Which level it is.

  LevelGeometry() = default;
  __device__ LevelGeometry(const Layout& layout, int level_index) : index(level_index) {
    const Level level = layout.level(index);
    const bool fits = level.width > 1 && level.height > 1;
    for (int axis = 0; axis < 2; ++axis) {
      const int extent = fits ? (axis == 0 ? level.width : level.height) : 2;
      extents[axis] = float(extent);
      last_windows[axis] = extent - 2;
    }
    start = fits ? level.start : 0;
    row = fits ? level.width : 0;
    weight_factor = fits ? 1 : level.width == 0 ? 0 : NAN;
  }
};

// A point's 2x2 taps, shifted to lie inside its level so that loads need no bounds checks. A pixel
// that the shift brings in has the weight 0. If such a pixel is not finite, the sum becomes NaN,
// and `Accumulator::store` recomputes it on the slow path.
struct Window {
  int pixels[2];  // Each row's left tap.
  Pack<float, 4> weights;

  __device__ Window(const Sample& sample, const LevelGeometry& geometry) {
    float across[2];
    float down[2];
    const int left = axis_weights(sample.x, geometry, 0, across);
    const int top = axis_weights(sample.y, geometry, 1, down);
    pixels[0] = geometry.start + top * geometry.row + left;
    pixels[1] = pixels[0] + geometry.row;
    const float weight = sample.weight * geometry.weight_factor;
    for (int tap = 0; tap < 4; ++tap) weights.items[tap] = down[tap / 2] * weight * across[tap % 2];
  }

 private:
  // Returns the window's start along one axis. A NaN position saturates to weights of 0.
  __device__ static int axis_weights(float position, const LevelGeometry& geometry, int axis,
                                     float (&weights)[2]) {
    const int first = ::max(::min(__float2int_rd(position), geometry.last_windows[axis]), 0);
    const float fraction = position - float(first);
    weights[0] = __saturatef(1 - fabsf(fraction));
    weights[1] = __saturatef(1 - fabsf(fraction - 1));
    return first;
  }
};

}  // namespace opgraft::attention
