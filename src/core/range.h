// Interval arithmetic. With it, one interpreter of the shape tape handles known extents, TensorRT's
// optimisation profiles and ONNX's unknown extents.
#pragma once

#include <cstdint>
#include <string>

namespace opgraft {

struct Range {
  int64_t low = 0;
  int64_t high = INT64_MAX;  // INT64_MAX means that there is no upper bound.

  static Range exactly(int64_t value) { return {value, value}; }
  // TensorRT and ONNX Runtime use a negative extent for an unknown one.
  static Range of_extent(int64_t extent) { return extent < 0 ? Range{} : exactly(extent); }
  bool is_exact() const { return low == high && low != INT64_MAX && low != INT64_MIN; }
};

// Applies one of the tape's binary operations (see abi.h). Overflow and division by zero give a
// range that is not exact.
Range apply(int32_t code, Range a, Range b);
// floor(a * factor), computed in double precision.
Range scale(Range a, double factor);

std::string to_string(Range range);

}  // namespace opgraft
