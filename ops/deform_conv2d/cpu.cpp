// The CPU kernel. A task samples a panel of columns that stays in the cache, and multiplies it.
// Vectors run along the sites, so the weights are read as they lie.
#include <opgraft/simd.h>
#include <opgraft/transpose.h>

#include "problem.h"

namespace opgraft::deform {
namespace {

constexpr int kSites = 64;
constexpr int kOutputs = 6;  // Whose sums stay in registers.
constexpr int kChannels = 64;
constexpr int kRows = 576;       // Of a panel, that are multiplied at once.
constexpr int kMostTaps = 1024;  // Each takes 16 KiB of the panel.

// `x` is channels-last.
template <int Lanes, class T>
class Task {
 public:
  explicit Task(const Problem<T>& p)
      : p_(p),
        rows_(std::min(kChannels, p.group_channels()) * p.taps()),
        panel_(size_t{kSites} * rows_) {}

  void run(int first_site, int group, int first_output, int most_outputs) {
    const int count = std::min(kSites, p_.images * p_.sites() - first_site);
    const int outputs = std::min(most_outputs, p_.group_outputs() - first_output);
    first_output += group * p_.group_outputs();
    for (int i = 0; i < count; ++i) sites_[i] = p_.site_at(first_site + i);
    sums_.assign(size_t{kSites} * round_up(outputs, kOutputs), 0);

    for (int first = 0; first < p_.group_channels(); first += kChannels) {
      const int depth = std::min(kChannels, p_.group_channels() - first);
      for (int tap = 0; tap < p_.taps(); ++tap) {
        sample(count, tap, group * p_.group_channels() + first, depth);
        move_to_panel(count, tap, depth);
      }
      const T* weights = p_.weight + first_output * filter_size() + first * p_.taps();
      for (int row = 0; row < depth * p_.taps(); row += kRows) {
        multiply(count, weights + row, outputs, row, std::min(kRows, depth * p_.taps() - row));
      }
    }
    store(count, first_output, outputs);
  }

 private:
  static constexpr int kVectors = Lanes == 16 ? 4 : 2;
  static constexpr int kStrip = kVectors * Lanes;  // Sites whose sums stay in registers.

  void sample(int count, int tap, int first, int depth) {
    static constexpr T kZeros[kChannels] = {};
    p_.for_each_run(first, first + depth, [&](int offset_group, int begin, int end) {
      for (int i = 0; i < count; ++i) taps_[i] = p_.sample(sites_[i], offset_group, tap);
      for (int i = 0; i < count; ++i) {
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

  void move_to_panel(int count, int tap, int depth) {
    const int stride = p_.taps() * kStrip;
    for (int site = 0; site < count; site += Lanes) {
      float* to = &panel_[(site / kStrip * rows_ + tap) * kStrip + site % kStrip];
      for (int c = 0; c < depth; c += Lanes) {
        Vector<Lanes> square[Lanes];
#pragma GCC unroll 16
        for (int i = 0; i < Lanes; ++i) square[i].load(columns_[site + i] + c);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < Lanes; ++i) {
          if (c + i < depth) square[i].store(to + (c + i) * stride);
        }
      }
    }
  }

  int64_t filter_size() const { return int64_t{p_.group_channels()} * p_.taps(); }

  void multiply(int count, const T* weights, int outputs, int first_row, int rows) {
    for (int output = 0; output < outputs; output += kOutputs) {
      const float* filters[kOutputs];
      for (int o = 0; o < kOutputs; ++o) {  // Past the end, the last repeats.
        const T* filter = weights + std::min(output + o, outputs - 1) * filter_size();
        if constexpr (std::is_same_v<T, float>) {
          filters[o] = filter;
        } else {
          std::copy_n(filter, rows, widened_[o]);
          filters[o] = widened_[o];
        }
      }
      for (int site = 0; site < count; site += kStrip) {
        multiply_tile(filters, &panel_[site * rows_ + first_row * kStrip], rows,
                      &sums_[kSites * output + site]);
      }
    }
  }

  static void multiply_tile(const float* const* filters, const float* strip, int rows,
                            float* totals) {
    Vector<Lanes> sums[kOutputs][kVectors]{};
#pragma GCC unroll 2
    for (int64_t row = 0; row < rows; ++row, strip += kStrip) {
      Vector<Lanes> values[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) values[v].load(strip + v * Lanes);
#pragma GCC unroll 6
      for (int o = 0; o < kOutputs; ++o) {
        const float weight = filters[o][row];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[o][v].lanes += weight * values[v].lanes;
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kOutputs * kVectors; ++i) {
      float* at = totals + i / kVectors * kSites + i % kVectors * Lanes;
      Vector<Lanes> total;
      total.load(at);
      total.lanes += sums[i / kVectors][i % kVectors].lanes;
      total.store(at);
    }
  }

  void store(int count, int first_output, int outputs) const {
    T* to[kSites];
    for (int i = 0; i < count; ++i) to[i] = &p_.y_at(sites_[i], first_output);
    const int64_t stride = p_.y_channels_last ? 1 : p_.sites();
    for (int o = 0; o < outputs; ++o) {
      const float bias = p_.bias ? float(p_.bias[first_output + o]) : 0;
      const float* sums = &sums_[kSites * o];
      for (int i = 0; i < count; ++i) to[i][o * stride] = sums[i] + bias;
    }
  }

  const Problem<T>& p_;
  int rows_;  // Of the panel: one for each channel and tap.
  Site sites_[kSites]{};
  BilinearTaps taps_[kSites]{};
  alignas(kCacheLine) float columns_[kSites][kChannels]{};
  AlignedArray<float> panel_;  // [strip, channel, tap, site]
  float widened_[kOutputs][kRows]{};
  AlignedArray<float> sums_;  // [output, site]
};

}  // namespace

template <class T>
void convolve(const Cpu& ctx, const Problem<T>& p) {
  const auto space = p.workspace();
  if (!space.is_affordable() || p.group_outputs() < 4 || p.taps() > kMostTaps) {
    return convolve_generally(ctx, p);
  }

  Problem<T> prepared = p;
  if (!p.x_channels_last) {
    T* x = ctx.scratch<T>(space.x_bytes / sizeof(T));
    copy_to_channels_last(ctx, p.x, x, p.images, p.channels, p.pixels());
    prepared.x = x;
  }

  const int64_t blocks = divide_up(p.images * p.sites(), kSites);
  // Each part samples anew, but few sites would leave threads idle.
  const int most = round_up(blocks * p.groups < 4 ? 128 : 512, kOutputs);
  const int64_t parts = divide_up(p.group_outputs(), most);
  ctx.parallel_for(p.groups * parts * blocks, 1, [&](int64_t begin, int64_t end) {
    with_best_lanes([&](auto lanes) {
      Task<lanes, T> task(prepared);
      for (int64_t i = begin; i < end; ++i) {
        task.run(int(i % blocks) * kSites, int(i / blocks / parts), int(i / blocks % parts) * most,
                 most);
      }
    });
  });
}

template void convolve(const Cpu&, const Problem<float>&);
template void convolve(const Cpu&, const Problem<half>&);
template void convolve(const Cpu&, const Problem<bfloat16>&);

}  // namespace opgraft::deform
