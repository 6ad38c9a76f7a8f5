#include "interpolate.h"

#include "geometry.h"

namespace opgraft {
namespace {

using Mode = Interpolate::Mode;

// Rejects attributes that would have no effect, since they are most likely mistakes.
void check_attributes(Rule& r, const Interpolate& op) {
  const bool pytorch_only = op.mode == Mode::nearest_exact || op.mode == Mode::area;
  const bool has_filter = op.mode != Mode::nearest && !pytorch_only;
  r.require(has_filter || !(op.align_corners || op.antialias),
            "align_corners and antialias need a linear or cubic mode");

  if (op.coordinates == Interpolate::Coordinates::pytorch) {
    const Interpolate defaults;
    r.require(op.nearest_mode == defaults.nearest_mode &&
                  op.cubic_coeff_a == defaults.cubic_coeff_a && !op.exclude_outside,
              "nearest_mode, cubic_coeff_a and exclude_outside need one of ONNX's values for "
              "coordinate_transformation_mode");
  } else {
    r.require(!pytorch_only && !op.align_corners,
              "nearest-exact, area and align_corners need coordinate_transformation_mode=pytorch");
  }
  for (const double factor : op.scale_factor) {
    r.require(factor > 0 && factor <= resize::kMaxAxisLength, "scale_factor must be in (0, 2^28]");
  }
}

}  // namespace

Shape Interpolate::shape(Rule& r, const Shape& x, const std::optional<Shape>& sizes) const {
  check_attributes(r, *this);
  const int axes = x.rank() - 2;
  r.require(axes >= 1 && axes <= 3, "x must have 3, 4 or 5 axes");
  r.require(axes == 2 || (mode != Mode::bilinear && mode != Mode::bicubic),
            "bilinear and bicubic need an x with 4 axes");
  r.require(axes == 3 || mode != Mode::trilinear, "trilinear needs an x with 5 axes");
  r.require(int{sizes.has_value()} + int{!size.empty()} + int{!scale_factor.empty()} == 1,
            "exactly one of size, scale_factor and the input sizes must be given");
  r.require((sizes ? sizes->rank() : int(size.size() + scale_factor.size())) == axes,
            "size or scale_factor must have one entry for each axis of x after the first two");

  Shape y{x[0], x[1]};
  for (int axis = 0; axis < axes; ++axis) {
    const Dim in = x[axis + 2];
    const Dim out = sizes          ? (*sizes)[axis]
                    : size.empty() ? in.scaled(scale_factor[axis])
                                   : Dim(size[axis]);
    r.require(out >= 0, "a size must not be negative");
    r.require(in > 0 || out == 0, "an empty axis cannot be resized");
    r.require(max(in, out) <= resize::kMaxAxisLength, "a resized axis must be at most 2^28 long");
    y.push_back(out);
  }

  for (Shape sample : {x, y}) {
    sample[0] = 1;
    r.require(sample.numel() <= resize::kMaxElements,
              "one sample of x or y must have at most 2^31 - 2^16 elements");
  }
  return y;
}

OPGRAFT_REGISTER(Interpolate);

}  // namespace opgraft
