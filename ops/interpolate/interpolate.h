// F.interpolate and ONNX's Resize as one op. docs/ops/interpolate.md says what it computes.
#pragma once

#include <opgraft/opgraft.h>

#include <optional>
#include <vector>

namespace opgraft {

struct Interpolate {
  enum class Mode : uint8_t {
    nearest,
    nearest_exact,
    linear,
    bilinear,
    trilinear,
    cubic,
    bicubic,
    area
  };
  // `pytorch` gives the op F.interpolate's meaning, and any other value gives it Resize's.
  enum class Coordinates : uint8_t {
    pytorch,
    half_pixel,
    half_pixel_symmetric,
    pytorch_half_pixel,
    align_corners,
    asymmetric
  };
  enum class Rounding : uint8_t { round_prefer_floor, round_prefer_ceil, floor, ceil };

  std::vector<int64_t> size;
  std::vector<double> scale_factor;
  Mode mode = Mode::nearest;
  bool align_corners = false;
  bool recompute_scale_factor = false;
  bool antialias = false;

  Coordinates coordinates = Coordinates::pytorch;
  Rounding nearest_mode = Rounding::round_prefer_floor;
  float cubic_coeff_a = -0.75F;
  bool exclude_outside = false;

  static constexpr auto schema =
      op("opgraft::interpolate")
          .inputs("x")
          .size_inputs("sizes")
          .outputs("y")
          .channels_last("x", "y")
          .attr("size", &Interpolate::size)
          .attr("scale_factor", &Interpolate::scale_factor)
          .attr("mode", &Interpolate::mode, "nearest", "nearest-exact", "linear", "bilinear",
                "trilinear", "cubic", "bicubic", "area")
          .attr("align_corners", &Interpolate::align_corners)
          .attr("recompute_scale_factor", &Interpolate::recompute_scale_factor)
          .attr("antialias", &Interpolate::antialias)
          .attr("coordinate_transformation_mode", &Interpolate::coordinates, "pytorch",
                "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                "asymmetric")
          .attr("nearest_mode", &Interpolate::nearest_mode, "round_prefer_floor",
                "round_prefer_ceil", "floor", "ceil")
          .attr("cubic_coeff_a", &Interpolate::cubic_coeff_a)
          .attr("exclude_outside", &Interpolate::exclude_outside)
          .doc("Resizes the axes after the first two, as F.interpolate or as ONNX's Resize.");

  Shape shape(Rule& r, const Shape& x, const std::optional<Shape>& sizes) const;

  template <class T>
  void cpu(Cpu ctx, In<T> x, Out<T> y) const;
  template <class T>
  void cuda(Cuda ctx, In<T> x, Out<T> y) const;
};

}  // namespace opgraft
