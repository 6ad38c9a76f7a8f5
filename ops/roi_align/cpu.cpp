// The CPU kernel. It lists a box's taps once, and applies them to all channels.
#include <opgraft/simd.h>
#include <opgraft/transpose.h>

#include "problem.h"

namespace opgraft::roi {
namespace {

struct Tap {
  int pixel;
  float weight;
};

// The taps of consecutive bins of one box, for average pooling.
class TapList {
 public:
  // Lists the taps of the bins from `first` on, until the list is full. Returns the first bin that
  // is left.
  template <class T>
  int fill(const Problem<T>& p, const Region& r, int first) {
    const Map<T>& map = p.maps[r.level];
    const float inverse_count = 1 / (float(r.down.samples) * float(r.across.samples));
    taps_.clear();
    ends_.assign(1, 0);
    int bin = first;
    for (; bin < p.bins() && taps_.size() < CpuTuning::kMaxListedTaps; ++bin) {
      for (int i = 0; i < r.down.samples; ++i) {
        for (int j = 0; j < r.across.samples; ++j) {
          const float v = r.down.position(bin / p.columns, i);
          const float u = r.across.position(bin % p.columns, j);
          add(r.to_map(v, u), map, inverse_count);
        }
      }
      ends_.push_back(taps_.size());
    }
    return bin;
  }

  // For channels-last maps. Averages `Lanes * Vectors` channels at a time from `channel` on, while
  // that many remain. Returns the first channel that is left.
  template <int Lanes, int Vectors, class T>
  int blend_channels(const T* x, int channels, int channel, T* y, int64_t bin_stride,
                     int64_t channel_stride) const {
    for (; channel + Lanes * Vectors <= channels; channel += Lanes * Vectors) {
      for (size_t bin = 0; bin + 1 < ends_.size(); ++bin) {
        Vector<Lanes> sums[Vectors]{};
        for (size_t tap = ends_[bin]; tap < ends_[bin + 1];) {
          Vector<Lanes> parts[Vectors]{};
          for (const size_t end = part_end(bin, tap); tap < end; ++tap) {
            for (int v = 0; v < Vectors; ++v) {
              Vector<Lanes> values;
              values.load(x + int64_t{taps_[tap].pixel} * channels + channel + v * Lanes);
              parts[v].lanes += taps_[tap].weight * values.lanes;
            }
          }
          for (int v = 0; v < Vectors; ++v) sums[v].lanes += parts[v].lanes;
        }
        T results[Lanes * Vectors];
        for (int v = 0; v < Vectors; ++v) sums[v].store(results + v * Lanes);
        T* to = y + bin * bin_stride + channel * channel_stride;
        for (int c = 0; c < Lanes * Vectors; ++c) to[c * channel_stride] = results[c];
      }
    }
    return channel;
  }

  // The same for contiguous maps. It takes several planes at once, so that their additions overlap
  // in the pipeline.
  template <int Planes, class T>
  int blend_planes(const T* x, int channels, int channel, int64_t pixels, T* y,
                   int64_t bins) const {
    for (; channel + Planes <= channels; channel += Planes) {
      for (size_t bin = 0; bin + 1 < ends_.size(); ++bin) {
        float sums[Planes] = {};
        for (size_t tap = ends_[bin]; tap < ends_[bin + 1];) {
          float parts[Planes] = {};
          for (const size_t end = part_end(bin, tap); tap < end; ++tap) {
            const T* from = x + channel * pixels + taps_[tap].pixel;
            for (int c = 0; c < Planes; ++c) parts[c] += taps_[tap].weight * from[c * pixels];
          }
          for (int c = 0; c < Planes; ++c) sums[c] += parts[c];
        }
        for (int c = 0; c < Planes; ++c) y[(channel + c) * bins + bin] = sums[c];
      }
    }
    return channel;
  }

 private:
  // A large bin is summed in parts, which greatly reduces the rounding error.
  size_t part_end(size_t bin, size_t tap) const {
    return std::min(tap + CpuTuning::kTapsPerPartialSum, ends_[bin + 1]);
  }

  template <class T>
  void add(Position at, const Map<T>& map, float inverse_count) {
    if (!map.is_near(at)) return;
    const LinearTaps down(at.y, map.height);
    const LinearTaps across(at.x, map.width);
    for (const auto [row, weight] :
         {Tap{down.low, 1 - down.fraction}, Tap{down.high, down.fraction}}) {
      taps_.push_back(
          {row * map.width + across.low, inverse_count * weight * (1 - across.fraction)});
      taps_.push_back({row * map.width + across.high, inverse_count * weight * across.fraction});
    }
  }

  std::vector<Tap> taps_;
  std::vector<size_t> ends_;
};

template <int Lanes, class T>
void average_box(const Problem<T>& p, int box, TapList& taps) {
  const Region region = p.region(box);
  const Map<T>& map = p.maps[region.level];
  const T* x = map.data + int64_t{region.image} * map.pixels() * p.channels;
  const int64_t bin_stride = p.y_channels_last ? p.channels : 1;
  const int64_t stride = p.y_channels_last ? 1 : p.bins();
  for (int bin = 0; bin < p.bins();) {
    T* y = &p.y_at(box, 0, bin);
    bin = taps.fill(p, region, bin);
    if (p.x_channels_last) {
      constexpr int kVectors = CpuTuning::kChannelsPerPass / Lanes;
      int done = taps.blend_channels<Lanes, kVectors>(x, p.channels, 0, y, bin_stride, stride);
      done = taps.blend_channels<4, 1>(x, p.channels, done, y, bin_stride, stride);
      taps.blend_channels<1, 1>(x, p.channels, done, y, bin_stride, stride);
    } else {
      const int done =
          taps.blend_planes<CpuTuning::kPlanesPerPass>(x, p.channels, 0, map.pixels(), y, stride);
      taps.blend_planes<1>(x, p.channels, done, map.pixels(), y, stride);
    }
  }
}

template <Mode kMode, class T>
void max_pool(const Cpu& ctx, const Problem<T>& p) {
  constexpr int kChannels = CpuTuning::kMaxPoolChannels;
  const int parts = divide_up(p.channels, kChannels);
  ctx.for_each(int64_t{p.boxes} * parts * p.bins(), [&](int64_t index) {
    const auto bin = int(index % p.bins());
    p.template pool_channels<kMode, kChannels>(int(index / p.bins() / parts),
                                               int(index / p.bins() % parts) * kChannels,
                                               bin / p.columns, bin % p.columns);
  });
}

}  // namespace

template <class T>
void align(const Cpu& ctx, Problem<T> p) {
  if (p.copies_to_channels_last(CpuTuning::kMaxPixelsPerBinToCopy)) {
    for (int level = 0; level < p.levels; ++level) {
      Map<T>& map = p.maps[level];
      T* copy = ctx.scratch<T>(int64_t{p.images} * p.channels * map.pixels());
      copy_to_channels_last(ctx, map.data, copy, p.images, p.channels, map.pixels());
      map.data = copy;
    }
    p.x_channels_last = true;
  }
  if (p.mode == Mode::max) return max_pool<Mode::max>(ctx, p);
  if (p.mode == Mode::max_onnx) return max_pool<Mode::max_onnx>(ctx, p);
  ctx.parallel_for(p.boxes, CpuTuning::kBoxGrain, [&](int64_t begin, int64_t end) {
    TapList taps;
    with_best_lanes([&](auto lanes) {
      for (auto box = int(begin); box < end; ++box) average_box<lanes>(p, box, taps);
    });
  });
}

template void align(const Cpu&, Problem<float>);
template void align(const Cpu&, Problem<half>);
template void align(const Cpu&, Problem<bfloat16>);

}  // namespace opgraft::roi
