// The arguments of one call, and the op's definition for a single output. Shared by the CPU and
// CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/erased.h>
#include <opgraft/pixels.h>

namespace opgraft::attention {

// The most entries in the attribute `points`, which gives each level its own number of points.
inline constexpr int kMaxListedLevels = 32;

struct Level {
  int height;
  int width;
  int start;
};

// An "item" is one head of one query of one image. Items are numbered as [image, query, head],
// which is their order in memory in the output and in the sampling locations.
template <class T>
struct Problem {
  const T* value;
  Indices spatial_shapes;
  Indices level_starts;
  FloatsOr<T> locations;
  FloatsOr<T> weights;
  T* y;
  int images;
  int pixels;
  int heads;
  int head_dim;  // The channels of a head.
  int queries;
  int levels;
  int points;            // Per item, over all levels.
  int points_per_level;  // 0 if `level_ends` is used instead.
  int pixel_packs;       // The stride between pixels in 16-byte packs. CUDA only.
  int level_ends[kMaxListedLevels];

  OPGRAFT_HD int items() const { return images * queries * heads; }
  OPGRAFT_HD int pixel_stride() const { return heads * head_dim; }

  OPGRAFT_HD int level_end(int index) const {
    return points_per_level > 0 ? (index + 1) * points_per_level : level_ends[index];
  }

  OPGRAFT_HD int level_of(int point) const {
    if (points_per_level > 0) return point / points_per_level;
    int index = 0;
    while (point >= level_ends[index]) ++index;
    return index;
  }

  // A level that is not entirely inside `value` is treated as empty.
  OPGRAFT_HD Level level(int index) const {
    const int64_t height = spatial_shapes[2 * int64_t{index}];
    const int64_t width = spatial_shapes[2 * int64_t{index} + 1];
    const int64_t start = level_starts[index];
    const bool fits = height > 0 && height <= pixels && width > 0 && width <= pixels &&
                      start >= 0 && start <= pixels - height * width;
    return fits ? Level{int(height), int(width), int(start)} : Level{};
  }

  // Where a head's channels begin in the first pixel of an image.
  OPGRAFT_HD const T* value_at(int image, int head) const {
    return value + (int64_t{image} * pixels * heads + head) * head_dim;
  }

  OPGRAFT_HD BilinearTaps taps(int item, int point, const Level& level) const {
    const int64_t index = int64_t{item} * points + point;
    return {locations[2 * index + 1] * float(level.height) - 0.5F,
            locations[2 * index] * float(level.width) - 0.5F,
            level.height,
            level.width,
            weights[index],
            level.start};
  }

  // Calls `add(weight, channels)` for each tap of an item.
  template <class Add>
  OPGRAFT_HD void for_each_tap(int item, const Add& add) const {
    const T* first = value_at(item / heads / queries, item % heads);
    for (int index = 0, point = 0; index < levels; ++index) {
      const Level current = level(index);
      for (const int end = level_end(index); point < end; ++point) {
        const BilinearTaps found = taps(item, point, current);
        for (int tap = 0; tap < 4; ++tap) {
          if (found.pixels[tap] < 0) continue;
          add(found.weights[tap], first + int64_t{found.pixels[tap]} * pixel_stride());
        }
      }
    }
  }

  OPGRAFT_HD void attend(int item, int channel) const {
    float sum = 0;
    for_each_tap(item, [&](float weight, const T* from) { sum += weight * from[channel]; });
    y[int64_t{item} * head_dim + channel] = sum;
  }
};

template <class T>
void attend(const Cpu& ctx, const Problem<T>& p);
template <class T>
void attend(const Cuda& ctx, const Problem<T>& p);

}  // namespace opgraft::attention
