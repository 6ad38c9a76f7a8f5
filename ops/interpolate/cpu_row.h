// Resizes one row along its width, where the lanes of a vector need different inputs.
#pragma once

#include <opgraft/simd.h>

#include "cpu_shuffles.h"

namespace opgraft::resize {

class RowResizer {
 public:
  // Vector loops may read this many floats past the end of an input row, and overwrite as many past
  // the end of an output row.
  static constexpr int kSlack = 32;

  explicit RowResizer(const Geometry& g)
      : pixels_(g.width.out),
        channels_(g.channels),
        taps_(g.width.max_taps),
        table_(g.width, channels_ == 1 && taps_ > kMaxScalarTaps ? kMaxLanes : 1),
        shuffles_(g, table_) {}

  template <int N>
  void resize(const float* in, float* out) const {
    if (shuffles_) return shuffles_(in, out);
    if (channels_ > kMinLanes) return sum_pixels<N>(in, out);
    if (channels_ > 1) return sum_pixels<kMinLanes>(in, out);
    if (taps_ > kMaxScalarTaps) return dot_products<N>(in, out);
    sum_scalars(in, out);
  }

 private:
  static constexpr int kMaxScalarTaps = CpuTuning::kMaxScalarTaps;
  static constexpr int kMinLanes = 4;  // The narrowest and the widest Vector.
  static constexpr int kMaxLanes = 16;

  // Sums N channels at a time. A store may run past a pixel's last channel, and the next pixel then
  // overwrites the excess.
  template <int N>
  void sum_pixels(const float* in, float* out) const {
    const int64_t channels = channels_;
    for (int x = 0; x < pixels_; ++x, out += channels) {
      const auto [begin, count, weights] = table_[x];
      for (int64_t channel = 0; channel < channels; channel += N) {
        const float* source = in + begin * channels + channel;
        Vector<N> sum;
        sum.load(source);
        sum.lanes *= weights[0];
        for (int k = 1; k < count; ++k) {
          Vector<N> values;
          values.load(source + k * channels);
          sum.lanes += weights[k] * values.lanes;
        }
        sum.store(out + channel);
      }
    }
  }

  void sum_scalars(const float* in, float* __restrict out) const {
    if (taps_ == 1) {
      for (int x = 0; x < pixels_; ++x) out[x] = in[table_[x].begin];
      return;
    }
    for (int x = 0; x < pixels_; ++x) {
      const auto [begin, count, weights] = table_[x];
      float sum = weights[0] * in[begin];
      for (int k = 1; k < kMaxScalarTaps && k < count; ++k) sum += weights[k] * in[begin + k];
      out[x] = sum;
    }
  }

  template <int N>
  void dot_products(const float* in, float* __restrict out) const {
    constexpr int kPart = CpuTuning::kDotProductVectors * N;  // The taps in one partial sum.
    for (int x = 0; x < pixels_; ++x) {
      const auto [begin, count, weights] = table_[x];
      Vector<N> factors;
      Vector<N> values;

      // Start with the last, partial vector. Its lanes past the window are masked, since a weight
      // of 0 would not cancel a NaN there.
      const int last = (count - 1) / N * N;
      factors.load(weights + last);
      values.load(in + begin + last);
      values.keep_first(count - last);
      Vector<N> total{factors.lanes * values.lanes};

      for (int part = 0; part < last; part += kPart) {
        Vector<N> sum{};
        for (int k = part; k < std::min(last, part + kPart); k += N) {
          factors.load(weights + k);
          values.load(in + begin + k);
          sum.lanes += factors.lanes * values.lanes;
        }
        total.lanes += sum.lanes;
      }
      out[x] = total.sum();
    }
  }

  int pixels_;
  int channels_;
  int taps_;
  WeightTable table_;
  Shuffles shuffles_;
};

}  // namespace opgraft::resize
