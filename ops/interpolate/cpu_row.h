// Resizes one row along its width, where the lanes of a vector need different inputs.
#pragma once

#include <vector>

#include "cpu_weights.h"
#include "geometry.h"

namespace opgraft::resize {

class RowResizer {
 public:
  // This many floats after the end of a row may be read, or in the output overwritten.
  static constexpr int kSlack = 32;

  explicit RowResizer(const Geometry& g);

  void operator()(const float* in, float* out) const;

 private:
  bool plan_shuffles(int lanes);

  Axis width_;
  int channels_;
  WeightTable table_;

  // Where the inputs of a vector of outputs lie within two vectors, a shuffle picks them out. For
  // each vector and tap: where those two start, and each lane's index into them and weight.
  int lanes_ = 0;
  std::vector<int> starts_;
  std::vector<int> indices_;
  std::vector<float> weights_;
};

}  // namespace opgraft::resize
