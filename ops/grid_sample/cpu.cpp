// The CPU kernel. It finds the windows of a batch of points once and applies them to many channels,
// in plain loops that the compiler vectorises for each instruction set.
#include <algorithm>

#include "problem.h"

namespace opgraft {
namespace grid_sample {
namespace {

constexpr int kBatch = 256;        // Its windows and pixels stay in the L1 cache.
constexpr int kPlanesAtOnce = 16;  // The rows that they have in use stay in the L2 cache.
constexpr int kTapsPerTask = 1 << 17;

// A window is K^(D-1) rows of K pixels.
template <int K, int D>
struct Windows {
  static constexpr int kRows = power(K, D - 1);

  float row_weight(int row, int point) const {
    return D == 2 ? weight[1][row][point]
                  : weight[1][row % K][point] * weight[D - 1][row / K][point];
  }

  int count;
  int row_step[kRows];
  alignas(64) int first[kBatch];
  alignas(64) float weight[D][K][kBatch];
};

template <int K, int D>
void locate(const Axis* axes, const float* __restrict grid, int count, Windows<K, D>& windows) {
  windows.count = count;
  for (int row = 0; row < windows.kRows; ++row) {
    windows.row_step[row] = axes[1].step(row % K) + axes[2].step(row / K);
  }
  std::fill_n(windows.first, count, 0);
  vectorized([&windows, axes, grid, count] {
    for (int d = 0; d < D; ++d) {
      const Axis axis = axes[d];
      for (int point = 0; point < count; ++point) {
        const Span<K> span = axis.window<K>(grid[point * D + d]);
        windows.first[point] += span.first * axis.stride();
        for (int i = 0; i < K; ++i) windows.weight[d][i][point] = span.weight[i];
      }
    }
  });
}

// One plane, vectorised over points. Rows are first copied side by side with one scalar move each,
// which takes K times fewer loads than gather instructions do.
template <int K, int D, class T>
void blend_plane(const Windows<K, D>& windows, const T* x, T* __restrict y) {
  constexpr int kRows = Windows<K, D>::kRows;
  constexpr int kRowsAtOnce = std::min(kRows, 4);
  const int count = windows.count;
  alignas(64) T rows[kRowsAtOnce][kBatch * K];
  alignas(64) float sums[kBatch];
  for (int done = 0; done < kRows; done += kRowsAtOnce) {
    const T* sources[kRowsAtOnce];
    for (int row = 0; row < kRowsAtOnce; ++row) sources[row] = x + windows.row_step[done + row];
    for (int point = 0; point < count; ++point) {
      for (int row = 0; row < kRowsAtOnce; ++row) {
        std::memcpy(&rows[row][point * K], sources[row] + windows.first[point], K * sizeof(T));
      }
    }
    for (int point = 0; point < count; ++point) {
      float sum = done == 0 ? 0.0F : sums[point];
#pragma GCC unroll 4
      for (int row = 0; row < kRowsAtOnce; ++row) {
        float along = 0;
#pragma GCC unroll 4
        for (int i = 0; i < K; ++i) along += windows.weight[0][i][point] * rows[row][point * K + i];
        sum += windows.row_weight(done + row, point) * along;
      }
      if (done + kRowsAtOnce < kRows) {
        sums[point] = sum;
      } else {
        y[point] = sum;
      }
    }
  }
}

// `N` adjacent channels of each point, as one vector.
template <int N, int K, int D, class T>
void blend_channels(const Windows<K, D>& windows, const Problem<T>& p, int channels, const T* x,
                    T* __restrict y) {
  const int64_t stride = p.pixel_stride;
  int64_t steps[K];
  for (int i = 0; i < K; ++i) steps[i] = p.axes[0].step(i) * stride;
  for (int point = 0; point < windows.count; ++point, y += stride) {
    for (int next = 0; next < channels; next += N) {
      const int channel = std::min(next, channels - N);  // The last vector overlaps.
      float sums[N] = {};
      for (int row = 0; row < windows.kRows; ++row) {
        const T* pixels = x + (windows.first[point] + windows.row_step[row]) * stride + channel;
        for (int i = 0; i < K; ++i) {
          const float weight = windows.row_weight(row, point) * windows.weight[0][i][point];
#pragma GCC unroll 1
          for (int c = 0; c < N; ++c) sums[c] += weight * pixels[steps[i] + c];
        }
      }
#pragma GCC unroll 1
      for (int c = 0; c < N; ++c) y[channel + c] = sums[c];
    }
  }
}

template <class T>
bool has_nan(const T* values, int64_t count) {
  int found = 0;
  vectorized([&found, values, count] {
    int any = 0;
    for (int64_t i = 0; i < count; ++i) any |= int{std::isnan(float(values[i]))};
    found = any;
  });
  return found != 0;
}

// The batch's coordinates as floats, in `buffer` if they need converting.
template <class T>
const float* coordinates(const Problem<T>& p, int64_t offset, int count, float* buffer) {
  if (p.grid_is_float) return static_cast<const float*>(p.grid) + offset;
  vectorized(
      [=, grid = static_cast<const T*>(p.grid)] { std::copy_n(grid + offset, count, buffer); });
  return buffer;
}

template <int K, int D, class T>
void sample_batch(const Problem<T>& p, int image, int first_channel, int channels,
                  int first_point) {
  const int count = std::min(kBatch, p.points - first_point);
  float buffer[kBatch * D];
  Windows<K, D> windows;
  locate(p.axes, coordinates(p, p.grid_offset(image, first_point), count * D, buffer), count,
         windows);

  const auto resample = [&](int channel) {
    for (int i = 0; i < count; ++i) resample_if_nan<K, D>(p, image, channel, first_point + i);
  };
  if (p.channels_last) {
    const T* x = p.x_at(image, 0);
    T* y = p.y_at(image, 0, first_point);
    if (channels >= 16) {
      vectorized([&] { blend_channels<16>(windows, p, channels, x, y); });
    } else if (channels >= 4) {
      blend_channels<4>(windows, p, channels, x, y);
    } else {
      blend_channels<1>(windows, p, channels, x, y);
    }
    if (!has_nan(y, int64_t{count} * channels)) return;
    for (int channel = 0; channel < channels; ++channel) resample(channel);
    return;
  }
  for (int channel = first_channel; channel < first_channel + channels; ++channel) {
    const T* x = p.x_at(image, channel);
    T* y = p.y_at(image, channel, first_point);
    if (p.axes[0].size() >= K) {
      vectorized([&] { blend_plane(windows, x, y); });
    } else {
      blend_channels<1>(windows, p, 1, x, y);
    }
    if (has_nan(y, count)) resample(channel);
  }
}

template <int K, int D, class T>
void sample(const Cpu& ctx, const Problem<T>& p) {
  const int group = p.channels_last ? p.channels : std::min(p.channels, kPlanesAtOnce);
  const int64_t groups = divide_up(p.channels, group);
  const int64_t batches = divide_up(p.points, kBatch);
  const int64_t taps = int64_t{std::min(p.points, kBatch)} * group * power(K, D);
  const int64_t grain = std::max<int64_t>(kTapsPerTask / taps, 1);
  ctx.parallel_for(p.images * groups * batches, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int channel = int(i / batches % groups) * group;
      sample_batch<K, D>(p, int(i / batches / groups), channel,
                         std::min(group, p.channels - channel), int(i % batches) * kBatch);
    }
  });
}

template <class T>
void run(const Cpu& ctx, const Problem<T>& p) {
  specialize(p, [&](auto taps, auto dims) { sample<taps, dims>(ctx, p); });
}

}  // namespace
}  // namespace grid_sample

template <class T, class Coordinate>
void GridSample::cpu(Cpu ctx, In<T> x, In<Coordinate> grid, Out<T> y) const {
  grid_sample::run(ctx, grid_sample::Problem<T>(*this, x, grid, y));
}

template void GridSample::cpu(Cpu, In<float>, In<float>, Out<float>) const;
template void GridSample::cpu(Cpu, In<half>, In<half>, Out<half>) const;
template void GridSample::cpu(Cpu, In<half>, In<float>, Out<half>) const;
template void GridSample::cpu(Cpu, In<bfloat16>, In<bfloat16>, Out<bfloat16>) const;
template void GridSample::cpu(Cpu, In<bfloat16>, In<float>, Out<bfloat16>) const;

}  // namespace opgraft
