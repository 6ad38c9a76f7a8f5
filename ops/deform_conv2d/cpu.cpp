// The CPU kernel. A task samples a panel of columns that stays in the cache, and multiplies it.
#include <opgraft/simd.h>
#include <opgraft/transpose.h>

#include "problem.h"

namespace opgraft::deform {
namespace {

constexpr int kRows = 6;  // Sites whose sums stay in registers.
constexpr int kSites = 16 * kRows;
constexpr int kChannels = 64;

template <class T>
int64_t tiles_of(const Problem<T>& p) {
  return divide_up(p.group_outputs(), kTileOutputs);
}

template <class T>
int64_t tile_size(const Problem<T>& p) {
  return int64_t{kTileOutputs} * p.group_channels() * p.taps();
}

// `x` is channels-last and `weight` [group, tile of outputs, channel, tap, output].
template <int Lanes, class T>
class Task {
 public:
  explicit Task(const Problem<T>& p) : p_(p) {}

  void run(int first_site, int group, int first_output, int most_outputs) {
    const int count = std::min(kSites, p_.images * p_.sites() - first_site);
    const int outputs = std::min(most_outputs, p_.group_outputs() - first_output);
    for (int i = 0; i < count; ++i) sites_[i] = p_.site_at(first_site + i);
    sums_.assign(size_t{kSites} * round_up(outputs, kOutputs), 0);

    const int channels = p_.group_channels();
    for (int first = 0; first < channels; first += kChannels) {
      const int depth = std::min(kChannels, channels - first);
      for (int tap = 0; tap < p_.taps(); ++tap) {
        sample(count, tap, group * channels + first, depth);
        const int64_t row = group * tiles_of(p_) * tile_size(p_) +
                            (int64_t{first} * p_.taps() + tap) * kTileOutputs;
        for (int output = 0; output < outputs; output += kOutputs) {
          const Panel panel{p_.weight + row, first_output + output,
                            std::min(kOutputs, outputs - output)};
          stage(panel, depth);
          float* sums = &sums_[size_t{kSites} * output];
          const int share = divide_up(depth, divide_up(count, kRows));
          for (int i = 0, c = 0; i < count; i += kRows, c += share) {
            prefetch_next_tap(panel, c, std::min(c + share, depth));
            multiply(i, depth, sums + i * kOutputs);
          }
        }
      }
    }
    store(count, group * p_.group_outputs() + first_output, outputs);
  }

 private:
  static constexpr int kVectors = Lanes == 16 ? 4 : 2;
  static constexpr int kOutputs = kVectors * Lanes;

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

  // The weights of one tap, for some channels and outputs.
  struct Panel {
    const T* weights;
    int first_output;
    int outputs;
  };

  // Calls `visit(channel, output, weights)` for each vector of the channels [begin, end).
  template <class Visit>
  void for_each_vector(const Panel& panel, int begin, int end, const Visit& visit) const {
    const int64_t stride = int64_t{p_.taps()} * kTileOutputs;
    for (int v = 0; v < panel.outputs; v += Lanes) {
      const int output = panel.first_output + v;
      const T* from = panel.weights + output / kTileOutputs * tile_size(p_) + output % kTileOutputs;
      for (int c = begin; c < end; ++c) visit(c, v, from + c * stride);
    }
  }

  void stage(const Panel& panel, int depth) {
    for_each_vector(panel, 0, depth, [&](int c, int v, const T* from) {
      Vector<Lanes> values;
      values.load(from);
      values.store(panel_[c] + v);
    });
  }

  // In shares between the products, since the CPU can await only a few cache lines at once.
  void prefetch_next_tap(const Panel& panel, int begin, int end) const {
    for_each_vector(panel, begin, end, [](int, int, const T* from) {
      __builtin_prefetch(from + kTileOutputs, 0, 2);
      asm volatile("");  // GCC drops a loop that only prefetches.
    });
  }

  void multiply(int first_row, int depth, float* totals) const {
    Vector<Lanes> sums[kRows][kVectors]{};
    for (int c = 0; c < depth; ++c) {
      Vector<Lanes> weights[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) weights[v].load(panel_[c] + v * Lanes);
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const float value = columns_[first_row + row][c];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v].lanes += value * weights[v].lanes;
      }
    }
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      Vector<Lanes> total;
      total.load(totals + i * Lanes);
      total.lanes += sums[i / kVectors][i % kVectors].lanes;
      total.store(totals + i * Lanes);
    }
  }

  void store(int count, int first_output, int outputs) const {
    T* to[kSites];
    for (int i = 0; i < count; ++i) to[i] = &p_.y_at(sites_[i], first_output);
    const int64_t stride = p_.y_channels_last ? 1 : p_.sites();
    for (int o = 0; o < outputs; ++o) {
      const float bias = p_.bias ? float(p_.bias[first_output + o]) : 0;
      const float* sums = &sums_[size_t{kSites} * (o / kOutputs * kOutputs) + o % kOutputs];
      for (int i = 0; i < count; ++i) to[i][o * stride] = sums[i * kOutputs] + bias;
    }
  }

  const Problem<T>& p_;
  Site sites_[kSites]{};
  BilinearTaps taps_[kSites]{};
  alignas(kCacheLine) float columns_[kSites][kChannels]{};
  alignas(kCacheLine) float panel_[kChannels][kOutputs]{};
  AlignedArray<float> sums_;  // [outputs / kOutputs, site, kOutputs]
};

// The last tile of a group repeats its last filter.
template <class T>
void reorder_weights(const Cpu& ctx, const Problem<T>& p, T* to) {
  const int64_t length = int64_t{p.group_channels()} * p.taps();
  ctx.parallel_for(p.groups * tiles_of(p), 1, [&](int64_t begin, int64_t end) {
    for (int64_t tile = begin; tile < end; ++tile) {
      const T* filters[kTileOutputs];
      for (int o = 0; o < kTileOutputs; ++o) {
        const int64_t output =
            std::min<int64_t>(tile % tiles_of(p) * kTileOutputs + o, p.group_outputs() - 1);
        filters[o] = p.weight + (tile / tiles_of(p) * p.group_outputs() + output) * length;
      }
      T* row = to + tile * tile_size(p);
      for (int64_t i = 0; i < length; ++i, row += kTileOutputs) {
        for (int o = 0; o < kTileOutputs; ++o) row[o] = filters[o][i];
      }
    }
  });
}

}  // namespace

template <class T>
void convolve(const Cpu& ctx, const Problem<T>& p) {
  const auto space = p.workspace();
  if (!space.is_affordable() || p.group_outputs() < 4) return convolve_generally(ctx, p);

  T* x = ctx.scratch<T>(space.x_bytes / sizeof(T));
  T* weight = ctx.scratch<T>(space.weight_bytes / sizeof(T));
  if (!p.x_channels_last) interleave(ctx, p.x, x, p.images, p.channels, p.pixels());
  reorder_weights(ctx, p, weight);
  Problem<T> prepared = p;
  prepared.x = p.x_channels_last ? p.x : x;
  prepared.weight = weight;

  const int64_t blocks = divide_up(p.images * p.sites(), kSites);
  const int most = blocks * p.groups < 8 ? 128 : 512;  // Few sites would leave threads idle.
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
