// The windows and weights of an Axis, precomputed for the CPU.
#pragma once

#include <opgraft/cpu.h>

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
    // `vectorized` is here for the rounding instructions, which baseline x86 lacks.
    vectorized([&] {
      for (int output = 0; output < axis.out; ++output) fill(axis, output);
    });
  }

  Entry operator[](int output) const {
    return {spans_[output].first, spans_[output].count, &weights_[output * pitch_]};
  }

 private:
  void fill(const Axis& axis, int output) {
    float* weights = &weights_[output * pitch_];
    if (axis.filter == Filter::linear && axis.has_fixed_taps()) {  // A fast path for long signals.
      const Taps<2> taps = axis.taps<2>(output);
      spans_[output] = axis.inside(taps.begin, taps.begin + 2);
      if (spans_[output].count == 2) {
        std::copy_n(taps.weights, 2, weights);
        return;
      }
    }

    const Window window = axis.window(output);
    const int end = std::min(window.end, window.begin + axis.max_taps);
    const auto [first, count] = spans_[output] = axis.inside(window.begin, end);
    double sum = 0;
    for (int input = window.begin; input < end; ++input) {
      const float weight = axis.weight(window, input);
      weights[axis.clamp(input) - first] += weight;
      sum += weight;
    }
    const double scale = 1 / sum;
    for (int k = 0; k < count; ++k) weights[k] = float(weights[k] * scale);
  }

  size_t pitch_;
  std::vector<Span> spans_;
  std::vector<float> weights_;
};

}  // namespace opgraft::resize
