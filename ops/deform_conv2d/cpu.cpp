// The CPU kernel: im2col and GEMM, one cache-sized panel at a time. A task samples a panel of the
// im2col matrix and multiplies it at once. SIMD vectors run along the output pixels, so the weights
// are read in their original layout and need no packing. Narrow groups share a panel, so that they
// also share the sampling positions and fill the vectors.
#include <opgraft/simd.h>
#include <opgraft/transpose.h>

#include "problem.h"

namespace opgraft::deform {
namespace {

constexpr int kPixels = CpuTuning::kPanelPixels;
constexpr int kOutputs = CpuTuning::kRegisterOutputs;
constexpr int kChannels = CpuTuning::kPanelChannels;
constexpr int kRows = CpuTuning::kRowsPerPass;

// The groups whose channels one panel holds.
template <class T>
int groups_per_panel(const Problem<T>& p) {
  return std::clamp(kChannels / p.group_channels(), 1, p.groups);
}

// One thread's buffers and loops. `p.x` must be channels-last.
template <int Lanes, class T>
class Task {
 public:
  explicit Task(const Problem<T>& p)
      : p_(p),
        rows_(std::min(kChannels, groups_per_panel(p) * p.group_channels()) * p.taps()),
        panel_(size_t{kPixels} * rows_) {}

  // `first_output` counts from the start of each group.
  void run(int first_pixel, int first_group, int first_output, int max_outputs) {
    count_ = std::min(kPixels, p_.images * p_.out_pixels() - first_pixel);
    for (int i = 0; i < count_; ++i) {
      out_pixels_[i] = p_.out_pixel_at(first_pixel + i);
      y_[i] = &p_.y_at(out_pixels_[i], 0);
    }
    const int groups = std::min(groups_per_panel(p_), p_.groups - first_group);
    const int channels = p_.group_channels();
    const int outputs = std::min(max_outputs, p_.group_outputs() - first_output);
    for (int group = 0; group < groups; ++group) {
      const int output = (first_group + group) * p_.group_outputs() + first_output;
      sums_.assign(size_t{kPixels} * outputs, 0);
      // Only a group that has the panel to itself takes this loop more than once.
      for (int first = 0; first < channels; first += kChannels) {
        const int depth = std::min(kChannels, channels - first);
        if (group == 0) fill_panel(first_group * channels + first, groups * depth);
        const T* weights = p_.weight + output * filter_size() + first * p_.taps();
        const int rows = depth * p_.taps();
        for (int row = 0; row < rows; row += kRows) {
          multiply(weights + row, outputs, group * rows + row, std::min(kRows, rows - row));
        }
      }
      store(output, outputs);
    }
  }

 private:
  static constexpr int kVectors =
      Lanes == 16 ? CpuTuning::kAvx512RegisterVectors : CpuTuning::kRegisterVectors;
  static constexpr int kStrip = kVectors * Lanes;  // The output pixels of a register tile.

  void fill_panel(int first_channel, int depth) {
    for (int tap = 0; tap < p_.taps(); ++tap) {
      sample(tap, first_channel, depth);
      move_to_panel(tap, depth);
    }
  }

  void sample(int tap, int first, int depth) {
    static constexpr T kZeros[kChannels] = {};
    p_.for_each_offset_group(first, first + depth, [&](int offset_group, int begin, int end) {
      for (int i = 0; i < count_; ++i) taps_[i] = p_.sample(out_pixels_[i], offset_group, tap);
      for (int i = 0; i < count_; ++i) {
        const T* from[4];
        for (int k = 0; k < 4; ++k) {
          const int64_t pixel = taps_[i].pixels[k];
          from[k] = pixel < 0 ? kZeros : p_.x + pixel * p_.channels + begin;
        }
        float* to = columns_[i] + (begin - first);
        int c = blend<Lanes>(from, taps_[i].weights, 0, end - begin, to);
        c = blend<4>(from, taps_[i].weights, c, end - begin, to);
        blend<1>(from, taps_[i].weights, c, end - begin, to);
      }
    });
  }

  template <int N>
  static int blend(const T* const* from, const float* weights, int c, int end, float* to) {
    for (; c + N <= end; c += N) {
      Vector<N> sum{};
      for (int k = 0; k < 4; ++k) {
        Vector<N> values;
        values.load(from[k] + c);
        sum.lanes += weights[k] * values.lanes;
      }
      sum.store(to + c);
    }
    return c;
  }

  // Transposes `columns_`, which is [output pixel, channel], into the panel.
  void move_to_panel(int tap, int depth) {
    const int stride = p_.taps() * kStrip;
    for (int out_pixel = 0; out_pixel < count_; out_pixel += Lanes) {
      float* to = &panel_[(out_pixel / kStrip * rows_ + tap) * kStrip + out_pixel % kStrip];
      for (int c = 0; c < depth; c += Lanes) {
        Vector<Lanes> square[Lanes];
#pragma GCC unroll 16
        for (int i = 0; i < Lanes; ++i) square[i].load(columns_[out_pixel + i] + c);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < Lanes; ++i) {
          if (c + i < depth) square[i].store(to + (c + i) * stride);
        }
      }
    }
  }

  int64_t filter_size() const { return int64_t{p_.group_channels()} * p_.taps(); }

  void multiply(const T* weights, int outputs, int first_row, int rows) {
    int output = 0;
    for (; output + kOutputs <= outputs; output += kOutputs) {
      multiply_filters<kOutputs>(weights, output, first_row, rows);
    }
    for (; output + 2 <= outputs; output += 2) {
      multiply_filters<2>(weights, output, first_row, rows);
    }
    if (output < outputs) multiply_filters<1>(weights, output, first_row, rows);
  }

  template <int Outputs>
  void multiply_filters(const T* weights, int output, int first_row, int rows) {
    const float* filters[Outputs];
    for (int o = 0; o < Outputs; ++o) {
      const T* filter = weights + (output + o) * filter_size();
      if constexpr (std::is_same_v<T, float>) {
        filters[o] = filter;
      } else {
        std::copy_n(filter, rows, widened_[o]);
        filters[o] = widened_[o];
      }
    }
    for (int out_pixel = 0; out_pixel < count_; out_pixel += kStrip) {
      multiply_tile<Outputs>(filters, &panel_[out_pixel * rows_ + first_row * kStrip], rows,
                             &sums_[kPixels * output + out_pixel]);
    }
  }

  // The GEMM microkernel.
  template <int Outputs>
  static void multiply_tile(const float* const* filters, const float* strip, int rows,
                            float* totals) {
    Vector<Lanes> sums[Outputs][kVectors]{};
#pragma GCC unroll CpuTuning::kRowUnroll
    for (int64_t row = 0; row < rows; ++row, strip += kStrip) {
      Vector<Lanes> values[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) values[v].load(strip + v * Lanes);
#pragma GCC unroll 6
      for (int o = 0; o < Outputs; ++o) {
        const float weight = filters[o][row];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[o][v].lanes += weight * values[v].lanes;
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < Outputs * kVectors; ++i) {
      float* at = totals + i / kVectors * kPixels + i % kVectors * Lanes;
      Vector<Lanes> total;
      total.load(at);
      total.lanes += sums[i / kVectors][i % kVectors].lanes;
      total.store(at);
    }
  }

  // Adds the bias, and applies `Problem::activate` to whole vectors. The scalar form branches on
  // each sum's sign, which the CPU mispredicts half of the time.
  void activate(float* sums, float bias) const {
    for (int i = 0; i < kPixels; i += Lanes) {
      Vector<Lanes> y;
      y.load(sums + i);
      y.lanes += bias;
      Vector<Lanes> if_negative{};
      if (p_.negative_slope != 0) if_negative.lanes = y.lanes * p_.negative_slope;
      y.lanes = y.lanes < 0 ? if_negative.lanes : y.lanes;
      y.store(sums + i);
    }
  }

  void store(int first_output, int outputs) {
    const int64_t stride = p_.y_channels_last ? 1 : p_.out_pixels();
    for (int o = 0; o < outputs; ++o) {
      float* sums = &sums_[kPixels * o];
      activate(sums, p_.bias_of(first_output + o));
      for (int i = 0; i < count_; ++i) y_[i][(first_output + o) * stride] = sums[i];
    }
  }

  const Problem<T>& p_;
  int rows_;       // The panel has a row for each channel and tap.
  int count_ = 0;  // The output pixels in use.
  OutputPixel out_pixels_[kPixels]{};
  T* y_[kPixels]{};  // Each one's first channel.
  BilinearTaps taps_[kPixels]{};
  alignas(kCacheLine) float columns_[kPixels][kChannels]{};
  AlignedArray<float> panel_;  // [strip, channel, tap, pixel in the strip]
  float widened_[kOutputs][kRows]{};
  AlignedArray<float> sums_;  // [output channel, output pixel]
};

}  // namespace

template <class T>
void convolve(const Cpu& ctx, const Problem<T>& p) {
  if (p.taps() > CpuTuning::kMaxTaps) return convolve_generic(ctx, p);

  Problem<T> prepared = p;
  std::vector<T> own_copy;  // There is no workspace if x is small beside the padded weights.
  if (!p.x_channels_last) {
    const auto space = p.workspace();
    const int64_t count = space.x_bytes / sizeof(T);
    if (!space.is_within_budget()) own_copy.resize(count);
    T* x = space.is_within_budget() ? ctx.scratch<T>(count) : own_copy.data();
    copy_to_channels_last(ctx, p.x, x, p.images, p.channels, p.pixels());
    prepared.x = x;
  }

  const int64_t panels = divide_up(p.images * p.out_pixels(), kPixels);
  const int bundle = groups_per_panel(p);
  const int bundles = divide_up(p.groups, bundle);
  const bool has_few_panels = panels * bundles < CpuTuning::kFewPanels;
  const int task_outputs =
      round_up(has_few_panels ? CpuTuning::kOutputsPerTaskIfFewPanels : CpuTuning::kOutputsPerTask,
               kOutputs);
  const int64_t parts = divide_up(p.group_outputs(), task_outputs);
  ctx.parallel_for(bundles * parts * panels, 1, [&](int64_t begin, int64_t end) {
    with_best_lanes([&](auto lanes) {
      Task<lanes, T> task(prepared);
      for (int64_t i = begin; i < end; ++i) {
        task.run(int(i % panels) * kPixels, int(i / panels / parts) * bundle,
                 int(i / panels % parts) * task_outputs, task_outputs);
      }
    });
  });
}

template void convolve(const Cpu&, const Problem<float>&);
template void convolve(const Cpu&, const Problem<half>&);
template void convolve(const Cpu&, const Problem<bfloat16>&);

}  // namespace opgraft::deform
