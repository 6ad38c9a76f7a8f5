// An Axis, tabulated for the CPU.
#pragma once

#include <algorithm>
#include <vector>

#include "axis.h"

namespace opgraft::resize {

class WeightTable {
 public:
  // The inputs [begin, begin + count), all inside the axis, and weights that sum to 1.
  struct Entry {
    int begin;
    int count;
    const float* weights;
  };

  // Each entry's weights are followed by zeros up to a multiple of `padding`.
  explicit WeightTable(const Axis& axis, int padding = 1)
      : pitch_(size_t(std::min(axis.max_taps, axis.in) + padding - 1) / padding * padding),
        spans_(axis.out),
        weights_(axis.out * pitch_) {
    for (int output = 0; output < axis.out; ++output) {
      const Window window = axis.window(output);
      const int end = std::min(window.end, window.begin + axis.max_taps);
      const auto [first, count] = axis.inside(window.begin, end);
      float* weights = &weights_[output * pitch_];
      double sum = 0;
      for (int input = window.begin; input < end; ++input) {
        const float weight = axis.weight(window, input);
        weights[axis.clamp(input) - first] += weight;
        sum += weight;
      }
      const double scale = 1 / sum;
      for (int k = 0; k < count; ++k) weights[k] = float(weights[k] * scale);
      spans_[output] = {first, count};
    }
  }

  Entry operator[](int output) const {
    return {spans_[output].first, spans_[output].count, &weights_[output * pitch_]};
  }

 private:
  size_t pitch_;
  std::vector<Span> spans_;
  std::vector<float> weights_;
};

}  // namespace opgraft::resize
