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
  // The object converts to false if shuffles would be slower, or the CPU has none.
  Shuffles(const Geometry& g, const WeightTable& table);

  explicit operator bool() const { return !starts_.empty(); }
  void operator()(const float* in, float* out) const;

 private:
  bool plan(const Geometry& g, const WeightTable& table);

  int lanes_;
  int taps_;
  int advance_ = 0;  // The outputs per vector. The more the row shrinks, the fewer there are.
  // For each group of outputs and each tap: where the two vectors start, and for each lane its
  // index into them and its weight.
  std::vector<int> starts_;
  AlignedArray<int> indices_;
  AlignedArray<float> weights_;
};

}  // namespace opgraft::resize
