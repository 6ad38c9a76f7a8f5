// A call of any of the three ops as the kernels see it, and the pooling of one bin.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>
#include <opgraft/math.h>

namespace opgraft::roi {

inline constexpr int kMostLevels = 8;

enum class Mode : uint8_t { avg, max, max_onnx };

// Copying the maps to channels-last pays if the boxes read about as many pixels as they have.
template <class Int>
auto pays_to_interleave(Int pixels, Int bins) {
  return pixels <= 32 * bins;
}

struct Position {
  float y;
  float x;
};

template <class T>
struct Map {
  const T* data;
  int height;
  int width;
  float scale;

  OPGRAFT_HD int pixels() const { return height * width; }

  // A sample further out counts as 0.
  OPGRAFT_HD bool is_near(Position at) const {
    return at.y >= -1 && at.y <= float(height) && at.x >= -1 && at.x <= float(width);
  }
};

// One axis of a box, in pixels of its map.
struct Side {
  float start;
  float bin;
  float step;
  int samples;  // In a bin.

  OPGRAFT_HD float position(int bin_index, int sample) const {
    return start + float(bin_index) * bin + (float(sample) + 0.5F) * step;
  }
};

// A box that names no image, or is not finite, has no samples.
struct Region {
  int level;
  int image;
  Side down;
  Side across;
  float centre_x;
  float centre_y;
  float cos;
  float sin;

  // Of the sample that lies `v` below and `u` beside the centre before the box is turned.
  OPGRAFT_HD Position place(float v, float u) const {
    return {v * cos - u * sin + centre_y, v * sin + u * cos + centre_x};
  }
};

// The two pixels around a position. Up to a pixel outside the map, it is moved onto the edge.
struct Pair {
  int low;
  int high;
  float past;

  OPGRAFT_HD Pair(float position, int size) {
    position = position > 0 ? position : 0;
    position = position < float(size - 1) ? position : float(size - 1);
    low = int(position);
    high = low < size - 1 ? low + 1 : low;
    past = position - float(low);
  }
};

template <class T>
struct Problem {
  Map<T> maps[kMostLevels];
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

  bool interleaves() const {
    int64_t pixels = 0;
    for (int level = 0; level < levels; ++level) pixels += int64_t{images} * maps[level].pixels();
    return !x_channels_last && pays_to_interleave(pixels, int64_t{boxes} * bins());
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
      const float reach = (a[axis + 2] - a[axis] + 1) * roi_scale_factor / 2 - 0.5F;
      a[axis] = centre - reach;
      a[axis + 2] = centre + reach;
    }
    const float shift = aligned ? 0.5F : 0;
    const float x = a[0] * map.scale - shift;
    const float y = a[1] * map.scale - shift;
    const float width = is_rotated ? a[2] * map.scale : a[2] * map.scale - shift - x;
    const float height = is_rotated ? a[3] * map.scale : a[3] * map.scale - shift - y;
    const bool is_finite = 0 * x + 0 * y + 0 * width + 0 * height + 0 * angle == 0;
    if (!is_finite || !(image > -1 && image < float(images)) || map.pixels() == 0) return r;

    r.image = int(image);
    r.down = side(y, height, rows, map);
    r.across = side(x, width, columns, map);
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
        if (const Position at = r.place(v, r.across.position(column, j)); map.is_near(at)) {
          add_sample<kMode>(Pair(at.y, map.height), Pair(at.x, map.width), map.width, load, totals);
        } else if (kMode != Mode::avg) {
          for (float& total : totals) total = greater(total, 0);
        }
      }
    }
    const float share =
        kMode != Mode::avg || is_empty ? 1 : 1 / (float(r.down.samples) * float(r.across.samples));
    for (int c = 0; c < N; ++c) results[c] = totals[c] * share;
  }

  // For any layout and size: writes one bin of the N channels from `first` on, or of those left.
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
  // A NaN wins.
  OPGRAFT_HD static float greater(float a, float b) { return b > a || b != b ? b : a; }

  template <Mode kMode, int N, class Load>
  OPGRAFT_HD static void add_sample(Pair down, Pair across, int width, const Load& load,
                                    float (&totals)[N]) {
    float values[4][N];
    float weights[4];
    for (int tap = 0; tap < 4; ++tap) {
      load(
          (tap / 2 == 1 ? down.high : down.low) * width + (tap % 2 == 1 ? across.high : across.low),
          values[tap]);
      weights[tap] = (tap / 2 == 1 ? down.past : 1 - down.past) *
                     (tap % 2 == 1 ? across.past : 1 - across.past);
    }
    for (int c = 0; c < N; ++c) {
      float sample = kMode == Mode::max ? 0 : totals[c];
      for (int tap = 0; tap < 4; ++tap) {
        const float term = weights[tap] * values[tap][c];
        sample = kMode == Mode::max_onnx ? greater(sample, term) : sample + term;
      }
      totals[c] = kMode == Mode::max ? greater(totals[c], sample) : sample;
    }
  }

  // floor(log2(size / finest_scale + 1e-6)), within the levels.
  OPGRAFT_HD int level_of(const float (&corners)[4]) const {
    if (levels == 1) return 0;
    const float size = sqrtf((corners[2] - corners[0]) * (corners[3] - corners[1]));
    int level = 0;
    while (level + 1 < levels && size / finest_scale + 1e-6F >= float(2 << level)) ++level;
    return level;
  }

  OPGRAFT_HD Side side(float start, float length, int count, const Map<T>& map) const {
    if (!aligned && length < 1) length = 1;
    const float bin = length / float(count);
    // Only a bin larger than the whole map meets this bound, which keeps wild boxes from hanging.
    const float most = fmaxf(float(map.height + map.width), 64);
    const int samples =
        sampling_ratio > 0 ? sampling_ratio : int(fminf(fmaxf(ceilf(bin), 0), most));
    return {is_rotated ? -length / 2 : start, bin, bin / float(samples), samples};
  }
};

template <class T>
void align(const Cpu& ctx, Problem<T> p);
template <class T>
void align(const Cuda& ctx, Problem<T> p);

}  // namespace opgraft::roi
