// What both CUDA kernels do for an item. Its channels lie across lanes, 16 bytes in each. Every
// lane prepares one point, and then the lanes share them.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::attention {

// A level, in the terms in which a point needs it.
struct alignas(16) Grid {
  float extents[2];
  int last_windows[2];
  int start;
  int row;
  float poison;  // NaN if a window does not fit, and else 1.

  Grid() = default;
  __device__ explicit Grid(const Level& level) {
    const bool fits = level.width > 1 && level.height > 1;
    for (int axis = 0; axis < 2; ++axis) {
      const int extent = fits ? (axis == 0 ? level.width : level.height) : 2;
      extents[axis] = float(extent);
      last_windows[axis] = extent - 2;
    }
    start = fits ? level.start : 0;
    row = fits ? level.width : 0;
    poison = fits ? 1 : NAN;
  }
};

// A point's taps, moved inside its level, with the weight 0 for a pixel that is no tap. If that
// pixel is not finite the sum becomes NaN, and is computed again from the definition.
struct Window {
  int rows[2];  // The first pack of each pair of taps.
  Pack<float, 4> weights;

  __device__ Window(float u, float v, float weight, const Grid& grid, int pixel_packs) {
    float across[2];
    float down[2];
    const int left = along(u, grid, 0, across);
    const int top = along(v, grid, 1, down);
    rows[0] = (grid.start + top * grid.row + left) * pixel_packs;
    rows[1] = rows[0] + grid.row * pixel_packs;
    weight *= grid.poison;
    for (int tap = 0; tap < 4; ++tap) weights.items[tap] = down[tap / 2] * weight * across[tap % 2];
  }

 private:
  // Saturating turns the weights of a NaN into 0.
  __device__ static int along(float location, const Grid& grid, int axis, float (&weights)[2]) {
    const float position = location * grid.extents[axis] - 0.5F;
    const int first = ::max(::min(__float2int_rd(position), grid.last_windows[axis]), 0);
    const float past = position - float(first);
    weights[0] = __saturatef(1 - fabsf(past));
    weights[1] = __saturatef(1 - fabsf(past - 1));
    return first;
  }
};

// Blocks take items in an order that suits the L1 cache. A turn is one query of as few adjacent
// heads as fill a cache line, and all queries of those heads follow each other.
struct Order {
  FastDivmod sharers;
  FastDivmod queries;
  FastDivmod teams;  // Of heads that share.
};

// A point as it lies in memory.
struct RawPoint {
  uint64_t location;
  uint32_t weight;
};

// One lane's share of an item. Lanes beyond the head's channels repeat the last, and store nothing.
// A block has at most `Threads`.
template <class T, int Lanes, int Threads>
class Share {
 public:
  // `first` is the head's first channel in its image.
  __device__ Share(const Problem<T>& p, int item, const T* first)
      : p_(p),
        item_(item),
        channel_(::min(lane() * kPack<T>, p.depth - kPack<T>)),
        value_(reinterpret_cast<const uint4*>(first + channel_)),
        first_point_(item * p.points) {}

  __device__ static int lane() { return threadIdx.x % Lanes; }

  // Adds the points from `begin` on, `Lanes` of every `stride`, with `Loads` of them under way.
  template <int Loads, class GridOf>
  __device__ void add_points(int begin, int stride, const GridOf& grid_of) {
    RawPoint raw = fetch(begin + lane());
    for (int round = 0; round < p_.points; round += stride) {
      const int point = round + begin + lane();
      const Window mine(p_.locations.value(raw.location, 0), p_.locations.value(raw.location, 1),
                        point < p_.points ? p_.weights.value(raw.weight) : 0,
                        grid_of(::min(point, p_.points - 1)), p_.pixel_packs);
      if (round + stride < p_.points) raw = fetch(point + stride);
      __syncwarp();
      weights_of(lane()) = mine.weights;
      __syncwarp();
      constexpr int kUnrolled = Lanes < 4 ? Lanes : 4;
      constexpr int kTogether = Loads < kUnrolled ? Loads : kUnrolled;
#pragma unroll 1
      for (int some = 0; some < Lanes && round + some < p_.points; some += kUnrolled) {
#pragma unroll
        for (int i = 0; i < kUnrolled; i += kTogether) add_windows<kTogether>(mine, some + i);
      }
    }
  }

  // Sums over the groups of lanes that have shared the item's points.
  __device__ void gather(int ways) {
    for (int apart = Lanes; apart < Lanes * ways; apart *= 2) {
      for (int c = 0; c < kPack<T>; ++c) sums_[c] += __shfl_xor_sync(~0U, sums_[c], apart);
    }
  }

  __device__ void store() const {
    if (channel_ != lane() * kPack<T>) return;
    if (!isnan(sums_.total()))
      return store_pack(p_.y + int64_t{item_} * p_.depth + channel_, sums_);
    // Inline: across a call that only some lanes make, ptxas 13.0 loses uniform registers.
#pragma unroll 1
    for (int c = 0; c < kPack<T>; ++c) p_.attend(item_, channel_ + c);
  }

 private:
  // One read stands for four shuffles. The places are permuted, so that reads meet in no bank.
  __device__ static Pack<float, 4>& weights_of(int other_lane) {
    __shared__ Pack<float, 4> all[Threads];
    const unsigned first = threadIdx.x - lane();
    return all[(first + first / 8 % (Lanes < 4 ? Lanes : 4)) ^ other_lane];
  }

  __device__ RawPoint fetch(int wanted) const {
    const int index = first_point_ + ::min(wanted, p_.points - 1);
    return {p_.locations.pair_bits(index), p_.weights.bits(index)};
  }

  template <int Count>
  __device__ void add_windows(const Window& mine, int first_lane) {
    uint4 packs[Count][4];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int left = __shfl_sync(~0U, mine.rows[row], first_lane + i, Lanes);
        packs[i][2 * row] = __ldg(advance(value_, left));
        packs[i][2 * row + 1] = __ldg(advance(value_, left + p_.pixel_packs));
      }
    }
    if constexpr (Count > 1) __syncwarp();  // Or the compiler saves registers by loading later.
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const Pack<float, 4> weights = weights_of(first_lane + i);
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) sums_.add(weights.items[tap], widen<T>(packs[i][tap]));
    }
  }

  const Problem<T>& p_;
  int item_;
  int channel_;
  const uint4* value_;
  int first_point_;
  Values<kPack<T>> sums_{};
};

}  // namespace opgraft::attention
