// Sites, grids, and which input site each tap of a kernel reads. Both devices share this.
#pragma once

#include <opgraft/portable.h>

#include <cmath>
#include <cstdint>

namespace opgraft::sparse {

// A grid with fewer spatial axes gets leading ones of extent 1.
inline constexpr int kAxes = 3;

// A hash table's entry holds a cell's number and a row's in 64 bits. These limits follow from that.
inline constexpr int kRowBits = 24;
inline constexpr int64_t kMaxRows = 16'000'000;
inline constexpr int64_t kMaxCells = 1'000'000'000'000;

// No row, no tap, or no coordinate.
inline constexpr int kNone = -1;

// The number of rows in use of a tensor with a fixed capacity. It is in the device's memory.
struct Count {
  const int32_t* value;
  int capacity;

  OPGRAFT_HD bool has_overflowed() const { return *value < 0 || *value > capacity; }
  OPGRAFT_HD int rows() const { return has_overflowed() ? 0 : *value; }
  // The value of features where there is no site. An overflow must show in every result.
  OPGRAFT_HD float background() const { return has_overflowed() ? NAN : 0.0F; }
};

struct Site {
  int batch;
  int at[kAxes];
};

struct Grid {
  int batch;
  int extents[kAxes];

  // The site's number in row-major order, or kNone if it is outside the grid.
  OPGRAFT_HD int64_t cell_of(const Site& site) const {
    bool is_inside = unsigned(site.batch) < unsigned(batch);
    uint64_t cell = site.batch;
    for (int axis = 0; axis < kAxes; ++axis) {
      is_inside &= unsigned(site.at[axis]) < unsigned(extents[axis]);
      cell = cell * extents[axis] + site.at[axis];
    }
    return is_inside ? int64_t(cell) : kNone;
  }
};

// A tensor of indices, [capacity, 1 + rank]. `Int` is const for an input.
template <class Int>
struct Indices {
  Int* data;
  int rank;

  OPGRAFT_HD Site operator[](int row) const {
    const Int* from = data + row * (1 + rank);
    return {from[0], {rank > 2 ? from[rank - 2] : 0, rank > 1 ? from[rank - 1] : 0, from[rank]}};
  }

  OPGRAFT_HD void set(int row, const Site& site) const {
    Int* to = data + row * (1 + rank);
    to[0] = site.batch;
    for (int axis = 0; axis < kAxes; ++axis) {
      if (axis >= kAxes - rank) to[1 + axis - (kAxes - rank)] = site.at[axis];
    }
  }
};

// Divides numbers in [0, 2^30) with a multiplication and a shift. Unlike FastDivmod, it runs on
// both devices.
class Divider {
 public:
  Divider(int divisor = 1) : divisor_(divisor) {
    while ((int64_t{1} << (shift_ - 30)) < divisor) ++shift_;
    factor_ = unsigned(((uint64_t{1} << shift_) + divisor - 1) / divisor);
  }

  OPGRAFT_HD operator int() const { return divisor_; }
  OPGRAFT_HD int divide(int n) const { return int(uint64_t{unsigned(n)} * factor_ >> shift_); }

 private:
  int divisor_;
  int shift_ = 30;
  unsigned factor_;
};

// The kernel along one axis. It ties a coarse coordinate to a fine one for each tap. A convolution
// goes from fine to coarse, and a transposed one from coarse to fine.
struct Window {
  int taps = 1;
  Divider stride = 1;
  int padding = 0;
  int dilation = 1;
  // Of all taps, every `period`-th can lead from one input to an output: at most `fan_out` taps.
  int period = 1;
  Divider fan_out = 1;

  OPGRAFT_HD int fine(int coarse, int tap) const {
    return coarse * stride - padding + tap * dilation;
  }
  // kNone if no coarse coordinate reaches `fine` by this tap.
  OPGRAFT_HD int coarse(int fine, int tap) const {
    const int scaled = fine + padding - tap * dilation;
    if (scaled < 0) return kNone;
    const int quotient = stride.divide(scaled);
    return quotient * stride == scaled ? quotient : kNone;
  }
};

// An output site that an input site feeds, and the tap by which it does.
struct Target {
  Site site;
  int tap;
};

struct Geometry {
  Grid input;
  Grid output;
  Window windows[kAxes];
  bool is_transposed;

  OPGRAFT_HD int taps() const { return windows[0].taps * windows[1].taps * windows[2].taps; }
  // The most outputs that one input can feed.
  OPGRAFT_HD int fan_out() const {
    return windows[0].fan_out * windows[1].fan_out * windows[2].fan_out;
  }

  // The coordinate that a tap reads along one axis. It may be outside the grid.
  OPGRAFT_HD int source(int axis, int output_coordinate, int tap) const {
    const Window& window = windows[axis];
    return is_transposed ? window.coarse(output_coordinate, tap)
                         : window.fine(output_coordinate, tap);
  }

  // The `index`-th of the `fan_out()` targets of an input site, in the order of their taps. A
  // target that does not exist is outside the output grid.
  OPGRAFT_HD Target target(const Site& from, int index) const {
    Target found{from, 0};
    int inner_taps = 1;
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const Window& window = windows[axis];
      const int outer = window.fan_out.divide(index);
      int tap = (index - outer * window.fan_out) * window.period;
      index = outer;
      int to = is_transposed ? window.fine(from.at[axis], tap) : window.coarse(from.at[axis], tap);
      for (int tried = 1; to < 0 && tried < window.period && tap < window.taps; ++tried) {
        to = window.coarse(from.at[axis], ++tap);
      }
      found.site.at[axis] = tap < window.taps ? to : kNone;
      found.tap += tap * inner_taps;
      inner_taps *= window.taps;
    }
    return found;
  }
};

}  // namespace opgraft::sparse
