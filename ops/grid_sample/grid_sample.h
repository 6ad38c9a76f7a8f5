// The op's definition. docs/ops/grid_sample.md gives its meaning.
#pragma once

#include <opgraft/opgraft.h>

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

  // Along each axis.
  int taps() const { return mode == Mode::nearest ? 1 : mode == Mode::bilinear ? 2 : 4; }

  Shape shape(Rule& r, Shape x, Shape grid) const;

  template <class T, class Coordinate>
  void cpu(Cpu ctx, In<T> x, In<Coordinate> grid, Out<T> y) const;
  template <class T, class Coordinate>
  void cuda(Cuda ctx, In<T> x, In<Coordinate> grid, Out<T> y) const;
};

namespace grid_sample {

// The CUDA kernels interleave planes in groups of this many, so that one load serves them all.
inline constexpr int kTexelChannels = 4;

// Whether a CUDA call gets the workspace for an interleaved copy of x (interleave.cuh). It must
// read enough windows, of `rows` rows each, to pay for the copy, and last long enough to hide a
// second launch. `pixels` and `points` are those of the whole batch, as Dims or as integers.
template <class Int>
auto may_interleave(int rows, Int channels, Int pixels, Int points) {
  constexpr int kFewestOutputs = 1 << 20;
  constexpr int kMostInputs = 1 << 27;
  return channels > 1 && pixels <= 2 * rows * points && channels * points >= kFewestOutputs &&
         channels * pixels <= kMostInputs;
}

}  // namespace grid_sample
}  // namespace opgraft
