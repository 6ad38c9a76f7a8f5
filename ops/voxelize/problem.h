// The arguments of one call, shared by the CPU and CUDA kernels.
#pragma once

#include <opgraft/cpu.h>
#include <opgraft/cuda.h>
#include <opgraft/math.h>

namespace opgraft::voxel {

// A cell's z, y and x, packed into one number.
using Key = unsigned long long;
inline constexpr int kBitsPerAxis = 21;
inline constexpr Key kNoCell = ~Key{0};

// Axis 0 is x, as in a point.
OPGRAFT_HD inline int coordinate(Key key, int axis) {
  return key == kNoCell ? -1 : int(key >> axis * kBitsPerAxis) & ((1 << kBitsPerAxis) - 1);
}

struct Grid {
  float origin[3];
  float cell_size[3];
  float cells[3];

  // The arithmetic is mmcv's, in fp32, so a point on a boundary falls to the same side.
  template <class T>
  OPGRAFT_HD Key key_of(const T* point) const {
    Key key = 0;
    bool is_inside = true;
    for (int axis = 0; axis < 3; ++axis) {
      const float cell = floorf((float(point[axis]) - origin[axis]) / cell_size[axis]);
      is_inside &= cell >= 0 && cell < cells[axis];  // False for NaN.
      key |= Key(is_inside ? int(cell) : 0) << axis * kBitsPerAxis;
    }
    return is_inside ? key : kNoCell;
  }
};

// A batch of point clouds, each padded to `capacity` points. A point's index counts through all
// frames.
struct Frames {
  const int32_t* point_counts;  // Null if every point is valid.
  int size;
  int capacity;

  OPGRAFT_HD int valid_points(int frame) const {
    const int count = point_counts ? point_counts[frame] : capacity;
    return count < 0 ? 0 : count < capacity ? count : capacity;
  }
};

template <class T>
struct Points {
  const T* data;
  int channels;

  OPGRAFT_HD const T* operator[](int index) const { return data + int64_t{index} * channels; }
};

// Each frame has a hash table with linear probing. It is at most half full.
inline constexpr int kSlotsPerPoint = 2;

OPGRAFT_HD inline int home_slot(Key key, int slots) {
  key *= 0x9E3779B97F4A7C15ULL;
  key = (key ^ key >> 32) * 0xD6E8FEB86659FD93ULL;
  return int((key >> 32) * Key(slots) >> 32);
}

// The part of a call that does not depend on the type of the points.
struct Grouping {
  Frames frames;
  Grid grid;
  int32_t* indices;
  int32_t* num_points;
  int32_t* count;
  int32_t* occupied;
  int max_points;
  int max_voxels;
  bool truncate;

  OPGRAFT_HD int rows() const { return frames.size * max_voxels; }

  // An overflow is reported as minus the number of rows that would have been enough.
  OPGRAFT_HD void write_count(int used_rows, int most_occupied) const {
    *count = most_occupied <= max_voxels || truncate ? used_rows : -most_occupied * frames.size;
  }

  // An unused row has the frame -1 and `kNoCell`.
  OPGRAFT_HD void describe_row(int row, int frame, Key key, int points) const {
    int32_t* index = indices + int64_t{row} * 4;
    index[0] = frame;
    for (int axis = 0; axis < 3; ++axis) index[3 - axis] = coordinate(key, axis);
    num_points[row] = points;
  }
};

template <class T>
struct Problem : Grouping {
  Points<T> points;
  T* voxels;
  bool mean;

  OPGRAFT_HD int64_t row_length() const { return int64_t{mean ? 1 : max_points} * points.channels; }
};

// workspace.h has the memory that each of these needs.
template <class T>
void voxelize(const Cpu& ctx, const Problem<T>& p);
template <class T>
void voxelize(const Cuda& ctx, const Problem<T>& p);

// The body of dynamic_voxelize, for one point.
template <class T>
struct FindCell {
  Frames frames;
  Grid grid;
  Points<T> points;
  int32_t* cells;

  OPGRAFT_HD void operator()(int64_t position) const {
    const auto index = int(position);
    const bool is_valid = index % frames.capacity < frames.valid_points(index / frames.capacity);
    const Key key = is_valid ? grid.key_of(points[index]) : kNoCell;
    for (int axis = 0; axis < 3; ++axis) cells[position * 3 + 2 - axis] = coordinate(key, axis);
  }
};

template <class T>
void find_cells(const Cpu& ctx, const FindCell<T>& body) {
  ctx.for_each(int64_t{body.frames.size} * body.frames.capacity, body);
}
template <class T>
void find_cells(const Cuda& ctx, const FindCell<T>& body);

}  // namespace opgraft::voxel
