// The arguments of a call of any of the three ops, and the pooling of one bin. Shared by the CPU
// and CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>
#include <opgraft/math.h>

#include "tuning.h"

namespace opgraft::roi {

inline constexpr int kMaxLevels = 8;

enum class Mode : uint8_t { avg, max, max_onnx };

// Whether copying the maps to channels-last is worth it. `Int` is a Dim or an integer, so that the
// shape rule and the kernels agree.
template <class Int>
auto is_worth_copying(Int pixels, Int bins, int limit = CommonTuning::kMaxPixelsPerBinToCopy) {
  return pixels <= limit * bins;
}

struct Position {
  float y;
  float x;
};

// Whether a sample is within one pixel of an axis. One that is further out counts as 0.
OPGRAFT_HD inline bool is_near_axis(float position, int size) {
  return position >= -1 && position <= float(size);
}

template <class T>
struct Map {
  const T* data;
  int height;
  int width;
  float scale;

  OPGRAFT_HD int pixels() const { return height * width; }

  OPGRAFT_HD bool is_near(Position at) const {
    return is_near_axis(at.y, height) && is_near_axis(at.x, width);
  }
};

// One axis of a box, in pixels of its map.
struct BoxAxis {
  float start;
  float bin;    // The size of a bin.
  float step;   // The distance between samples.
  int samples;  // Per bin.

  OPGRAFT_HD float position(int bin_index, int sample) const {
    return start + float(bin_index) * bin + (float(sample) + 0.5F) * step;
  }
};

// A box in the pixels of its map. It has no samples if its image index is out of range or one of
// its numbers is not finite.
struct Region {
  int level;
  int image;
  BoxAxis down;
  BoxAxis across;
  float centre_x;
  float centre_y;
  float cos;
  float sin;

  // Rotates the offset (v, u) from the box's centre, and gives the position in the map. For a box
  // that is not rotated, the centre is 0 and this is the identity.
  OPGRAFT_HD Position to_map(float v, float u) const {
    return {v * cos - u * sin + centre_y, v * sin + u * cos + centre_x};
  }
};

// The two pixels around a position along one axis. A position outside the map is clamped to the
// edge.
struct LinearTaps {
  int low;
  int high;
  float fraction;  // The weight of `high`.

  OPGRAFT_HD LinearTaps(float position, int size) {
    position = position > 0 ? position : 0;
    position = position < float(size - 1) ? position : float(size - 1);
    low = int(position);
    high = low < size - 1 ? low + 1 : low;
    fraction = position - float(low);
  }
};

template <class T>
struct Problem {
  Map<T> maps[kMaxLevels];
  FloatsOr<T> rois;
  T* y;
  int levels;
  int images;
  int channels;
  int boxes;
  int rows;
  int columns;
  int sampling_ratio;
  float finest_scale;
  float roi_scale_factor;
  Mode mode;
  bool aligned;
  bool is_rotated;
  bool clockwise;
  bool x_channels_last;
  bool y_channels_last;

  OPGRAFT_HD int bins() const { return rows * columns; }
  OPGRAFT_HD bool is_separable() const { return mode == Mode::avg && !is_rotated; }

  bool copies_to_channels_last(int limit = CommonTuning::kMaxPixelsPerBinToCopy) const {
    int64_t pixels = 0;
    for (int level = 0; level < levels; ++level) pixels += int64_t{images} * maps[level].pixels();
    return !x_channels_last && is_worth_copying(pixels, int64_t{boxes} * bins(), limit);
  }

  OPGRAFT_HD T& y_at(int box, int channel, int bin) const {
    const int64_t within =
        y_channels_last ? int64_t{bin} * channels + channel : int64_t{channel} * bins() + bin;
    return y[int64_t{box} * channels * bins() + within];
  }

  OPGRAFT_HD Region region(int box) const {
    const int64_t first = int64_t{box} * (is_rotated ? 6 : 5);
    const float image = rois[first];
    float a[] = {rois[first + 1], rois[first + 2], rois[first + 3], rois[first + 4]};
    const float angle = is_rotated ? rois[first + 5] : 0;
    Region r{level_of(a), 0, {}, {}, 0, 0, 1, 0};
    const Map<T>& map = maps[r.level];
    for (int axis = 0; axis < 2; ++axis) {
      if (roi_scale_factor <= 0) break;
      const float centre = (a[axis] + a[axis + 2]) / 2;
      const float half_size = (a[axis + 2] - a[axis] + 1) * roi_scale_factor / 2 - 0.5F;
      a[axis] = centre - half_size;
      a[axis + 2] = centre + half_size;
    }
    const float shift = aligned ? 0.5F : 0;
    const float x = a[0] * map.scale - shift;
    const float y = a[1] * map.scale - shift;
    const float width = is_rotated ? a[2] * map.scale : a[2] * map.scale - shift - x;
    const float height = is_rotated ? a[3] * map.scale : a[3] * map.scale - shift - y;
    const bool is_finite = 0 * x + 0 * y + 0 * width + 0 * height + 0 * angle == 0;
    const bool is_in_batch = images > 0 && image > -1 && image < float(images);  // It is truncated.
    if (!is_finite || !is_in_batch || map.pixels() == 0) return r;

    r.image = int(image);
    r.down = box_axis(y, height, rows, map);
    r.across = box_axis(x, width, columns, map);
    if (!is_rotated) return r;
    r.centre_x = x;
    r.centre_y = y;
    r.cos = cosf(angle);
    r.sin = clockwise ? -sinf(angle) : sinf(angle);
    return r;
  }

  // `load(pixel, values)` reads N channels of a pixel of the region's image.
  template <Mode kMode, int N, class Load>
  OPGRAFT_HD void pool(const Region& r, int row, int column, const Load& load,
                       float* results) const {
    const Map<T> map = maps[r.level];
    const bool is_empty = r.down.samples == 0 || r.across.samples == 0;
    float totals[N];
    for (float& total : totals) total = kMode == Mode::avg || is_empty ? 0 : -INFINITY;
    for (int i = 0; i < r.down.samples; ++i) {
      const float v = r.down.position(row, i);
      for (int j = 0; j < r.across.samples; ++j) {
        if (const Position at = r.to_map(v, r.across.position(column, j)); map.is_near(at)) {
          add_sample<kMode>(LinearTaps(at.y, map.height), LinearTaps(at.x, map.width), map.width,
                            load, totals);
        } else if (kMode != Mode::avg) {
          for (float& total : totals) total = max_or_nan(total, 0);
        }
      }
    }
    const float inverse_count =
        kMode != Mode::avg || is_empty ? 1 : 1 / (float(r.down.samples) * float(r.across.samples));
    for (int c = 0; c < N; ++c) results[c] = totals[c] * inverse_count;
  }

  // The generic path, for any layout and size. Writes one bin of N channels from `first` on, or of
  // fewer at the end.
  template <Mode kMode, int N>
  OPGRAFT_HD void pool_channels(int box, int first, int row, int column) const {
    const int last = channels - first < N ? channels - first - 1 : N - 1;
    const Region r = region(box);
    const Map<T>& map = maps[r.level];
    const int pixel_stride = x_channels_last ? channels : 1;
    const int64_t channel_stride = x_channels_last ? 1 : map.pixels();
    const T* image = map.data + int64_t{r.image} * channels * map.pixels();
    const T* planes[N];
    for (int c = 0; c < N; ++c)
      planes[c] = image + (first + (c < last ? c : last)) * channel_stride;
    const auto load = [&](int pixel, float* values) {
      for (int c = 0; c < N; ++c) values[c] = planes[c][int64_t{pixel} * pixel_stride];
    };
    float results[N];
    pool<kMode, N>(r, row, column, load, results);
    for (int c = 0; c < N; ++c) {
      if (c <= last) y_at(box, first + c, row * columns + column) = results[c];
    }
  }

 private:
  // A maximum that propagates NaN.
  OPGRAFT_HD static float max_or_nan(float a, float b) { return b > a || b != b ? b : a; }

  template <Mode kMode, int N, class Load>
  OPGRAFT_HD static void add_sample(LinearTaps down, LinearTaps across, int width, const Load& load,
                                    float (&totals)[N]) {
    float values[4][N];
    float weights[4];
    for (int tap = 0; tap < 4; ++tap) {
      load(
          (tap / 2 == 1 ? down.high : down.low) * width + (tap % 2 == 1 ? across.high : across.low),
          values[tap]);
      weights[tap] = (tap / 2 == 1 ? down.fraction : 1 - down.fraction) *
                     (tap % 2 == 1 ? across.fraction : 1 - across.fraction);
    }
    for (int c = 0; c < N; ++c) {
      float sample = kMode == Mode::max ? 0 : totals[c];
      for (int tap = 0; tap < 4; ++tap) {
        const float term = weights[tap] * values[tap][c];
        sample = kMode == Mode::max_onnx ? max_or_nan(sample, term) : sample + term;
      }
      totals[c] = kMode == Mode::max ? max_or_nan(totals[c], sample) : sample;
    }
  }

  // floor(log2(size / finest_scale + 1e-6)), clamped to the levels that exist.
  OPGRAFT_HD int level_of(const float (&corners)[4]) const {
    if (levels == 1) return 0;
    const float size = sqrtf((corners[2] - corners[0]) * (corners[3] - corners[1]));
    int level = 0;
    while (level + 1 < levels && size / finest_scale + 1e-6F >= float(2 << level)) ++level;
    return level;
  }

  OPGRAFT_HD BoxAxis box_axis(float start, float length, int count, const Map<T>& map) const {
    if (!aligned && length < 1) length = 1;
    const float bin = length / float(count);
    // Only a bin larger than the whole map reaches this bound. It keeps a huge box from running for
    // an unbounded time.
    const float max_samples = fmaxf(float(map.height + map.width), 64);
    const int samples =
        sampling_ratio > 0 ? sampling_ratio : int(fminf(fmaxf(ceilf(bin), 0), max_samples));
    return {is_rotated ? -length / 2 : start, bin, bin / float(samples), samples};
  }
};

template <class T>
void align(const Cpu& ctx, Problem<T> p);
template <class T>
void align(const Cuda& ctx, Problem<T> p);

}  // namespace opgraft::roi
