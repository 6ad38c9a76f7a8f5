// The arguments of one call of sparse_conv, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/math.h>

#include "maps.h"

namespace opgraft::sparse {

template <class T>
struct Convolution {
  const T* features;  // [input_rows, in_channels]
  const T* weight;    // [out_channels, taps, in_channels]
  const T* bias;      // May be null.
  const T* residual;  // May be null.
  T* y;
  NeighbourMap<const int32_t> neighbours;
  Count count;
  int input_rows;
  int taps;
  int in_channels;
  int out_channels;
  float negative_slope;
  bool fills_padding;

  OPGRAFT_HD bool is_input_row(int row) const { return unsigned(row) < unsigned(input_rows); }

  // One element of the convolution, without tensor cores.
  OPGRAFT_HD float sum(int row, int channel) const {
    float total = 0;
    for (int tap = 0; tap < taps && !std::isnan(total); ++tap) {
      const int source = neighbours(tap, row);
      if (!is_input_row(source)) continue;
      const T* x = features + int64_t{source} * in_channels;
      const T* w = weight + (channel * taps + tap) * in_channels;
      float part = 0;
      for (int i = 0; i < in_channels; ++i) part += float(x[i]) * float(w[i]);
      total += part;
    }
    return total;
  }

  OPGRAFT_HD float activated(float value) const {
    if (!(value < 0)) return value;
    return negative_slope == 0 ? 0 : value * negative_slope;
  }

  // Adds the bias and the residual, applies the activation, and stores the result.
  OPGRAFT_HD void finish(int row, int channel, float value) const {
    const int64_t at = int64_t{row} * out_channels + channel;
    if (bias) value += float(bias[channel]);
    if (residual) value += float(residual[at]);
    y[at] = T(activated(value));
  }
};

// On CUDA, rows of features and of weights are copied in packs of this many bytes. Other channel
// counts are padded in the workspace first.
inline constexpr int kPackBytes = 16;

// The CPU kernel copies the weights with the output channels last, padded to a multiple of this.
inline constexpr int kCpuChannelMultiple = 32;

template <class T>
void convolve(const Cpu& ctx, const Convolution<T>& p);
template <class T>
void convolve(const Cuda& ctx, const Convolution<T>& p);

}  // namespace opgraft::sparse
