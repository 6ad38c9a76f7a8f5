// Resizes one row along its width, where the lanes of a vector need different inputs.
#pragma once

#include <opgraft/simd.h>

#include "cpu_shuffles.h"

namespace opgraft::resize {

class RowResizer {
 public:
  // This many floats after the end of a row may be read, or in the output overwritten.
  static constexpr int kSlack = 32;

  explicit RowResizer(const Geometry& g)
      : pixels_(g.width.out),
        channels_(g.channels),
        taps_(g.width.max_taps),
        table_(g.width, channels_ == 1 && taps_ > 4 ? 16 : 1),
        shuffles_(g, table_) {}

  template <int N>
  void resize(const float* in, float* out) const {
    if (shuffles_) return shuffles_(in, out);
    if (channels_ > 4) return sum_pixels<N>(in, out);
    if (channels_ > 1) return sum_pixels<4>(in, out);
    if (taps_ > 4) return dot_products<N>(in, out);
    sum_scalars(in, out);
  }

 private:
  // N channels at a time. What spills past a pixel's last channel, the next pixel overwrites.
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
      for (int k = 1; k < 4 && k < count; ++k) sum += weights[k] * in[begin + k];
      out[x] = sum;
    }
  }

  template <int N>
  void dot_products(const float* in, float* __restrict out) const {
    constexpr int kRun = 32 * N;  // Summing in runs keeps the error of a huge window small.
    for (int x = 0; x < pixels_; ++x) {
      const auto [begin, count, weights] = table_[x];
      Vector<N> factors;
      Vector<N> values;

      // The last vector first. A NaN past the window must stay out, which weight 0 does not ensure.
      const int last = (count - 1) / N * N;
      factors.load(weights + last);
      values.load(in + begin + last);
      values.keep_first(count - last);
      Vector<N> total{factors.lanes * values.lanes};

      for (int run = 0; run < last; run += kRun) {
        Vector<N> sum{};
        for (int k = run; k < std::min(last, run + kRun); k += N) {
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
