// The arguments of one call, and the generic kernel, shared by the CPU and CUDA code.
//
// "Outputs" are output channels, and a "tap" is one position of the filter.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/pixels.h>

#include "offsets.h"
#include "tuning.h"

namespace opgraft::deform {

// The weight operand of one mma instruction: this many output channels, by 32 bytes of input
// channels.
inline constexpr int kTileOutputs = 16;
inline constexpr int kTileBytes = 32;

// The workspace holds a channels-last copy of x, and the weights in the order in which the CUDA
// kernel reads them. `Int` is a Dim or an integer, so that the shape rule and the kernels agree.
template <class Int>
struct Workspace {
  Int x_bytes;
  Int weight_bytes;
  Int max_bytes;

  Workspace(Int element, Int x_elements, Int groups, Int group_outputs, Int group_channels,
            Int taps)
      : x_bytes(padded(x_elements * element, kScratchAlignment)),
        weight_bytes(padded(groups * padded(group_outputs, kTileOutputs) * taps *
                                padded(group_channels * element, kTileBytes),
                            kScratchAlignment)),
        max_bytes((2 * x_elements + groups * group_outputs * group_channels * taps) * element) {}

  // Padding can make the workspace too large. The call then gets none, and on CUDA takes a kernel
  // that needs none.
  auto is_within_budget() const { return x_bytes + weight_bytes <= max_bytes; }

 private:
  static Int padded(Int count, int64_t unit) { return (count + (unit - 1)) / unit * unit; }
};

struct Axis {
  int in;
  int out;
  int taps;
  int stride;
  int padding;
  int dilation;

  OPGRAFT_HD int position(int output, int tap) const {
    return output * stride - padding + tap * dilation;
  }
};

struct OutputPixel {
  int image;
  int y;
  int x;
};

template <class T>
struct Problem {
  const T* x;
  Offsets<T> offsets;
  Guidance<T> guidance;
  const T* weight;
  const T* bias;
  T* y;
  float negative_slope = 1;  // The activation, as a leaky ReLU: 1 for none, and 0 for ReLU.
  bool x_channels_last;
  bool y_channels_last;
  bool allow_tf32;
  int images;
  int channels;
  int outputs;
  int groups;
  int offset_groups;
  Axis vertical;
  Axis horizontal;

  OPGRAFT_HD int taps() const { return vertical.taps * horizontal.taps; }
  OPGRAFT_HD int pixels() const { return vertical.in * horizontal.in; }
  OPGRAFT_HD int out_pixels() const { return vertical.out * horizontal.out; }  // Per image.
  OPGRAFT_HD int group_channels() const { return channels / groups; }
  OPGRAFT_HD int group_outputs() const { return outputs / groups; }
  OPGRAFT_HD int offset_channels() const { return channels / offset_groups; }

  OPGRAFT_HD float bias_of(int output) const { return bias ? float(bias[output]) : 0; }

  // NaN stays NaN, and ReLU turns minus infinity into 0.
  OPGRAFT_HD float activate(float sum) const {
    // Two selects in a row. Nested, they become a branch for each sum of the epilogue.
    const float scaled = negative_slope == 0 ? 0 : sum * negative_slope;
    return sum < 0 ? scaled : sum;
  }

  Workspace<int64_t> workspace() const {
    const int64_t elements = int64_t{images} * channels * pixels();
    return {sizeof(T), elements, groups, group_outputs(), group_channels(), taps()};
  }

  // In tiled order, so that consecutive indices are close both vertically and horizontally.
  OPGRAFT_HD OutputPixel out_pixel_at(int index) const {
    const Pixel at =
        in_block_order(index % out_pixels(), vertical.out, horizontal.out,
                       CommonTuning::kPixelBlockRows, CommonTuning::kPixelBlockColumns);
    return {index / out_pixels(), at.y, at.x};
  }

  OPGRAFT_HD T& y_at(const OutputPixel& out_pixel, int output) const {
    const int64_t pixel = out_pixel.y * horizontal.out + out_pixel.x;
    const int64_t within =
        y_channels_last ? pixel * outputs + output : output * int64_t{out_pixels()} + pixel;
    return y[int64_t{out_pixel.image} * outputs * out_pixels() + within];
  }

  OPGRAFT_HD RawOffsets raw_offsets(const OutputPixel& out_pixel, int offset_group, int tap) const {
    const int pixel = out_pixel.y * horizontal.out + out_pixel.x;
    return offsets.load(out_pixel.image, pixel, offset_group * taps() + tap);
  }

  // The input pixels that the filter tap (row, column) reads. Their indices count through the whole
  // batch. A kernel that never gets guidance leaves out its code, and so saves registers.
  template <bool kMayBeGuided = true>
  OPGRAFT_HD BilinearTaps sample(const OutputPixel& out_pixel, int offset_group, int row,
                                 int column, const RawOffsets& raw) const {
    TapOffsets tap = offsets.decode(raw);
    if constexpr (kMayBeGuided) {
      const int pixel = out_pixel.y * horizontal.out + out_pixel.x;
      guidance.apply(tap, out_pixel.image, pixel, offset_group);
    }
    return {float(vertical.position(out_pixel.y, row)) + tap.y,
            float(horizontal.position(out_pixel.x, column)) + tap.x,
            vertical.in,
            horizontal.in,
            tap.mask,
            out_pixel.image * pixels()};
  }

  OPGRAFT_HD BilinearTaps sample(const OutputPixel& out_pixel, int offset_group, int tap) const {
    return sample(out_pixel, offset_group, tap / horizontal.taps, tap % horizontal.taps,
                  raw_offsets(out_pixel, offset_group, tap));
  }

  // Splits the channels [begin, end) by offset group, and calls `visit(offset_group, first, last)`
  // for each range.
  template <class Visit>
  OPGRAFT_HD void for_each_offset_group(int begin, int end, const Visit& visit) const {
    while (begin < end) {
      const int offset_group = begin / offset_channels();
      const int limit = (offset_group + 1) * offset_channels();
      visit(offset_group, begin, limit < end ? limit : end);
      begin = limit;
    }
  }
};

// The kernel for any size, on both devices. One call computes one output pixel, for up to `Outputs`
// output channels of one group.
template <class T, int Outputs>
struct GenericKernel {
  Problem<T> p;

  OPGRAFT_HD int parts() const { return divide_up(p.group_outputs(), Outputs); }
  int64_t count() const { return int64_t{p.images} * p.out_pixels() * p.groups * parts(); }

  OPGRAFT_HD void operator()(int64_t index) const {
    const int pixel = int(index % p.out_pixels());
    const int part = int(index / p.out_pixels() % parts());
    const int group = int(index / p.out_pixels() / parts() % p.groups);
    const OutputPixel out_pixel{int(index / p.out_pixels() / parts() / p.groups),
                                pixel / p.horizontal.out, pixel % p.horizontal.out};
    const int first_output = group * p.group_outputs() + part * Outputs;
    const int outputs = p.group_outputs() - part * Outputs;
    const int first_channel = group * p.group_channels();
    const int64_t filter = int64_t{p.group_channels()} * p.taps();

    float totals[Outputs] = {};
    for (int tap = 0; tap < p.taps(); ++tap) {
      float sums[Outputs] = {};  // Partial sums reduce the rounding error.
      p.for_each_offset_group(first_channel, first_channel + p.group_channels(),
                              [&](int offset_group, int begin, int end) {
                                const BilinearTaps taps = p.sample(out_pixel, offset_group, tap);
                                for (int channel = begin; channel < end; ++channel) {
                                  const float value = blend(taps, out_pixel.image, channel);
                                  const T* weight = p.weight + first_output * filter +
                                                    (channel - first_channel) * p.taps() + tap;
                                  for (int o = 0; o < Outputs; ++o) {
                                    if (o < outputs) sums[o] += weight[o * filter] * value;
                                  }
                                }
                              });
      for (int o = 0; o < Outputs; ++o) totals[o] += sums[o];
    }
    for (int o = 0; o < Outputs; ++o) {
      if (o >= outputs) continue;
      p.y_at(out_pixel, first_output + o) = p.activate(totals[o] + p.bias_of(first_output + o));
    }
  }

 private:
  OPGRAFT_HD float blend(const BilinearTaps& taps, int image, int channel) const {
    const int64_t plane = (int64_t{image} * (p.channels - 1) + channel) * p.pixels();
    float value = 0;
    for (int i = 0; i < 4; ++i) {
      const int64_t pixel = taps.pixels[i];
      if (pixel < 0) continue;
      value +=
          taps.weights[i] * p.x[p.x_channels_last ? pixel * p.channels + channel : plane + pixel];
    }
    return value;
  }
};

template <class Ctx, class T>
void convolve_generic(const Ctx& ctx, const Problem<T>& p) {
  const auto run = [&](const auto& kernel) { ctx.for_each(kernel.count(), kernel); };
  constexpr int kOutputs = CommonTuning::kGenericOutputs;
  p.group_outputs() == 1 ? run(GenericKernel<T, 1>{p}) : run(GenericKernel<T, kOutputs>{p});
}

template <class T>
void convolve(const Cpu& ctx, const Problem<T>& p);
template <class T>
void convolve(const Cuda& ctx, const Problem<T>& p);

}  // namespace opgraft::deform
