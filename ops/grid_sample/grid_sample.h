// The op's definition. docs/ops/grid_sample.md gives its meaning.
#pragma once

#include <opgraft/opgraft.h>

#include "tuning.h"

namespace opgraft {

struct GridSample {
  enum class Mode : uint8_t { bilinear, nearest, bicubic };
  enum class Padding : uint8_t { zeros, border, reflection };

  Mode mode = Mode::bilinear;
  Padding padding_mode = Padding::zeros;
  bool align_corners = false;

  using dtypes = FloatsWithCoordinates;
  static constexpr auto schema =
      op("opgraft::grid_sample")
          .inputs("x", "grid")
          .outputs("y")
          .attr("mode", &GridSample::mode, "bilinear", "nearest", "bicubic")
          .attr("padding_mode", &GridSample::padding_mode, "zeros", "border", "reflection")
          .attr("align_corners", &GridSample::align_corners)
          .channels_last("x", "y")
          .doc("Samples x at the points of a grid, as F.grid_sample.");

  // The input pixels that a point reads along each axis.
  int taps() const { return mode == Mode::nearest ? 1 : mode == Mode::bilinear ? 2 : 4; }

  Shape shape(Rule& r, Shape x, Shape grid) const;

  template <class T, class Coordinate>
  void cpu(Cpu ctx, In<T> x, In<Coordinate> grid, Out<T> y) const;
  template <class T, class Coordinate>
  void cuda(Cuda ctx, In<T> x, In<Coordinate> grid, Out<T> y) const;
};

namespace grid_sample {

// A "texel" is one pixel of this many channels, stored side by side so that one load fetches them
// all. The CUDA kernels interleave contiguous planes into texels.
inline constexpr int kTexelChannels = CudaTuning::kTexelChannels;

// Whether a CUDA call gets the workspace for an interleaved copy of x (see interleave.cuh). A
// window has `rows` rows. `pixels` and `points` count the whole batch. `Int` is a Dim or an
// integer, so that the shape rule and the kernels agree.
template <class Int>
auto may_interleave(int rows, Int channels, Int pixels, Int points) {
  return channels > 1 && pixels <= CudaTuning::kMaxPixelsPerWindowRow * rows * points &&
         channels * points >= CudaTuning::kMinInterleavedOutputs &&
         channels * pixels <= CudaTuning::kMaxInterleavedInputs;
}

}  // namespace grid_sample
}  // namespace opgraft
