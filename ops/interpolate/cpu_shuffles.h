// Resizes along the width with x86's variable shuffles. One shuffle picks a tap for several outputs
// out of two vectors of inputs, many times faster than a gather.
#pragma once

#include <opgraft/simd.h>

#include <vector>

#include "cpu_weights.h"
#include "geometry.h"

namespace opgraft::resize {

class Shuffles {
 public:
  // The result is empty where shuffles would not pay, or the CPU lacks them.
  Shuffles(const Geometry& g, const WeightTable& table);

  explicit operator bool() const { return !starts_.empty(); }
  void operator()(const float* in, float* out) const;

 private:
  bool plan(const Geometry& g, const WeightTable& table);

  int lanes_;
  int taps_;
  int advance_ = 0;  // The lanes in use: fewer, the more the row shrinks.
  // For each group of outputs and each tap: where the two vectors start, and for each lane its
  // index into them and its weight.
  std::vector<int> starts_;
  AlignedArray<int> indices_;
  AlignedArray<float> weights_;
};

}  // namespace opgraft::resize
