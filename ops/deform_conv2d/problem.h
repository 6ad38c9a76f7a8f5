// One call as the kernels see it, and the op's meaning for any part of it.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>
#include <opgraft/pixels.h>

namespace opgraft::deform {

// A tile of weights has this many output channels, and 32 bytes of input channels.
inline constexpr int kTileOutputs = 16;
inline constexpr int kTileBytes = 32;

// The workspace holds x channels-last, and the weights in the order that a kernel reads them.
// `Int` is a Dim or an integer, so that the shape rule and the kernels agree.
template <class Int>
struct Workspace {
  Int x_bytes;
  Int weight_bytes;
  Int most_bytes;

  Workspace(Int element, Int x_elements, Int groups, Int group_outputs, Int group_channels,
            Int taps)
      : x_bytes(whole(x_elements * element, kScratchAlignment)),
        weight_bytes(whole(groups * whole(group_outputs, kTileOutputs) * taps *
                               whole(group_channels * element, kTileBytes),
                           kScratchAlignment)),
        most_bytes((2 * x_elements + groups * group_outputs * group_channels * taps) * element) {}

  // If not, the call takes the general kernel, which needs none.
  auto is_affordable() const { return x_bytes + weight_bytes <= most_bytes; }

 private:
  static Int whole(Int count, int64_t unit) { return (count + (unit - 1)) / unit * unit; }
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

// An output pixel.
struct Site {
  int image;
  int y;
  int x;
};

// The offsets and the mask of one tap, as they lie in memory.
struct Shift {
  uint32_t y;
  uint32_t x;
  uint32_t mask;
};

template <class T>
struct Problem {
  const T* x;
  FloatsOr<T> offset;
  const T* weight;
  const T* bias;
  FloatsOr<T> mask;
  T* y;
  bool has_mask;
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
  OPGRAFT_HD int sites() const { return vertical.out * horizontal.out; }  // Of one image.
  OPGRAFT_HD int group_channels() const { return channels / groups; }
  OPGRAFT_HD int group_outputs() const { return outputs / groups; }
  OPGRAFT_HD int offset_channels() const { return channels / offset_groups; }

  Workspace<int64_t> workspace() const {
    const int64_t elements = int64_t{images} * channels * pixels();
    return {sizeof(T), elements, groups, group_outputs(), group_channels(), taps()};
  }

  // In an order in which neighbours in both directions follow each other closely.
  OPGRAFT_HD Site site_at(int index) const {
    const Pixel at = in_block_order(index % sites(), vertical.out, horizontal.out, 8, 16);
    return {index / sites(), at.y, at.x};
  }

  OPGRAFT_HD T& y_at(const Site& site, int output) const {
    const int64_t pixel = site.y * horizontal.out + site.x;
    const int64_t within =
        y_channels_last ? pixel * outputs + output : output * int64_t{sites()} + pixel;
    return y[int64_t{site.image} * outputs * sites() + within];
  }

  OPGRAFT_HD Shift shift(const Site& site, int offset_group, int tap) const {
    const int64_t plane =
        ((int64_t{site.image} * offset_groups + offset_group) * taps() + tap) * sites();
    const int pixel = site.y * horizontal.out + site.x;
    return {offset.bits(2 * plane + pixel), offset.bits(2 * plane + sites() + pixel),
            has_mask ? mask.bits(plane + pixel) : 0};
  }

  // The pixels are numbered through the whole batch.
  OPGRAFT_HD BilinearTaps sample(const Site& site, int row, int column, const Shift& by) const {
    return {float(vertical.position(site.y, row)) + offset.value(by.y),
            float(horizontal.position(site.x, column)) + offset.value(by.x),
            vertical.in,
            horizontal.in,
            has_mask ? mask.value(by.mask) : 1,
            site.image * pixels()};
  }

  OPGRAFT_HD BilinearTaps sample(const Site& site, int offset_group, int tap) const {
    return sample(site, tap / horizontal.taps, tap % horizontal.taps,
                  shift(site, offset_group, tap));
  }

  // Calls `visit(offset_group, first, last)` for the runs of channels that share their offsets.
  template <class Visit>
  OPGRAFT_HD void for_each_run(int begin, int end, const Visit& visit) const {
    while (begin < end) {
      const int offset_group = begin / offset_channels();
      const int limit = (offset_group + 1) * offset_channels();
      visit(offset_group, begin, limit < end ? limit : end);
      begin = limit;
    }
  }
};

// The kernel for any size, on both devices. A call takes one site, and some outputs of a group.
template <class T, int Outputs>
struct GeneralKernel {
  Problem<T> p;

  OPGRAFT_HD int parts() const { return divide_up(p.group_outputs(), Outputs); }
  int64_t count() const { return int64_t{p.images} * p.sites() * p.groups * parts(); }

  OPGRAFT_HD void operator()(int64_t index) const {
    const int pixel = int(index % p.sites());
    const int part = int(index / p.sites() % parts());
    const int group = int(index / p.sites() / parts() % p.groups);
    const Site site{int(index / p.sites() / parts() / p.groups), pixel / p.horizontal.out,
                    pixel % p.horizontal.out};
    const int first_output = group * p.group_outputs() + part * Outputs;
    const int outputs = p.group_outputs() - part * Outputs;
    const int first_channel = group * p.group_channels();
    const int64_t filter = int64_t{p.group_channels()} * p.taps();

    float totals[Outputs] = {};
    for (int tap = 0; tap < p.taps(); ++tap) {
      float sums[Outputs] = {};  // Short sums round less.
      p.for_each_run(
          first_channel, first_channel + p.group_channels(), [&](int of, int begin, int end) {
            const BilinearTaps taps = p.sample(site, of, tap);
            for (int channel = begin; channel < end; ++channel) {
              const float value = blend(taps, site.image, channel);
              const T* weight =
                  p.weight + first_output * filter + (channel - first_channel) * p.taps() + tap;
              for (int o = 0; o < Outputs; ++o) {
                if (o < outputs) sums[o] += weight[o * filter] * value;
              }
            }
          });
      for (int o = 0; o < Outputs; ++o) totals[o] += sums[o];
    }
    for (int o = 0; o < Outputs; ++o) {
      if (o >= outputs) continue;
      p.y_at(site, first_output + o) = totals[o] + (p.bias ? float(p.bias[first_output + o]) : 0);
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
void convolve_generally(const Ctx& ctx, const Problem<T>& p) {
  const auto run = [&](const auto& kernel) { ctx.for_each(kernel.count(), kernel); };
  p.group_outputs() == 1 ? run(GeneralKernel<T, 1>{p}) : run(GeneralKernel<T, 16>{p});
}

template <class T>
void convolve(const Cpu& ctx, const Problem<T>& p);
template <class T>
void convolve(const Cuda& ctx, const Problem<T>& p);

}  // namespace opgraft::deform
