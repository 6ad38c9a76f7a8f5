// Interval arithmetic. One replay of the tape serves known extents, TensorRT's profiles and
// ONNX's unknown extents alike.
#pragma once

#include <cstdint>
#include <string>

namespace opgraft {

struct Range {
  int64_t low = 0;
  int64_t high = INT64_MAX;  // Also stands for anything larger.

  static Range exactly(int64_t value) { return {value, value}; }
  // Negative extents mean unknown ones in TensorRT and ONNX Runtime.
  static Range of_extent(int64_t extent) { return extent < 0 ? Range{} : exactly(extent); }
  bool is_exact() const { return low == high && low != INT64_MAX && low != INT64_MIN; }
};

// `code` is one of the nine operations of abi.h. Overflow and division by 0 give inexact ranges.
Range apply(int32_t code, Range a, Range b);
Range scale(Range a, double factor);

std::string to_string(Range range);

}  // namespace opgraft
