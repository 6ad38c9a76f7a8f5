// The op's attributes and shape rule. docs/ops/grid_sample.md gives its meaning.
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

  Shape shape(Rule& r, Shape x, Shape grid) const;

  template <class T, class Coordinate>
  void cpu(Cpu ctx, In<T> x, In<Coordinate> grid, Out<T> y) const;
  template <class T, class Coordinate>
  void cuda(Cuda ctx, In<T> x, In<Coordinate> grid, Out<T> y) const;
};

}  // namespace opgraft
