// The inner loop of both CUDA kernels. An item's channels are spread over a group of lanes, 16
// bytes per lane. Each lane computes the offsets and weights of one point, and then all lanes of
// the group sample each of those points.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"
#include "tuning.h"

namespace opgraft::attention {

// The values of a level that sampling needs, precomputed. The arrays are width first.
struct alignas(16) LevelGeometry {
  float extents[2];
  int last_windows[2];  // The last position at which a 2x2 window can start.
  int start;
  int row;  // The pixels from one row to the next.
  // Multiplies the weights. It is 1, or NaN if the level is too small for a 2x2 window, which sends
  // the item to the slow path in `store`.
  float one_or_nan;

  LevelGeometry() = default;
  __device__ explicit LevelGeometry(const Level& level) {
    const bool fits = level.width > 1 && level.height > 1;
    for (int axis = 0; axis < 2; ++axis) {
      const int extent = fits ? (axis == 0 ? level.width : level.height) : 2;
      extents[axis] = float(extent);
      last_windows[axis] = extent - 2;
    }
    start = fits ? level.start : 0;
    row = fits ? level.width : 0;
    one_or_nan = fits ? 1 : NAN;
  }
};

// A point's 2x2 taps, shifted to lie inside its level so that loads need no bounds checks. A pixel
// that the shift brings in has the weight 0. If such a pixel is not finite, the sum becomes NaN,
// and `store` recomputes it on the slow path.
struct Window {
  int rows[2];  // The offset of each row's left tap, in packs.
  Pack<float, 4> weights;

  __device__ Window(float u, float v, float weight, const LevelGeometry& geometry,
                    int pixel_packs) {
    float across[2];
    float down[2];
    const int left = axis_weights(u, geometry, 0, across);
    const int top = axis_weights(v, geometry, 1, down);
    rows[0] = (geometry.start + top * geometry.row + left) * pixel_packs;
    rows[1] = rows[0] + geometry.row * pixel_packs;
    weight *= geometry.one_or_nan;
    for (int tap = 0; tap < 4; ++tap) weights.items[tap] = down[tap / 2] * weight * across[tap % 2];
  }

 private:
  // Returns the window's start along one axis. A NaN location saturates to weights of 0.
  __device__ static int axis_weights(float location, const LevelGeometry& geometry, int axis,
                                     float (&weights)[2]) {
    const float position = location * geometry.extents[axis] - 0.5F;
    const int first = ::max(::min(__float2int_rd(position), geometry.last_windows[axis]), 0);
    const float fraction = position - float(first);
    weights[0] = __saturatef(1 - fabsf(fraction));
    weights[1] = __saturatef(1 - fabsf(fraction - 1));
    return first;
  }
};

// An order of items that suits the L1 cache: [image, head group, query, head in the group]. A head
// group is as few adjacent heads as fill a cache line. A "task" is one query of one head group.
struct ItemOrder {
  FastDivmod heads_per_group;
  FastDivmod queries;
  FastDivmod head_groups;
};

// A point's location and weight as loaded, before conversion to float.
struct RawPoint {
  uint64_t location;
  uint32_t weight;
};

// Accumulates one lane's pack of channels of an item. Lanes past the head's last channel duplicate
// the last pack and store nothing. `Threads` is the largest block size.
template <class T, int Lanes, int Threads>
class Accumulator {
 public:
  // `first` is the head's first channel in its image.
  __device__ Accumulator(const Problem<T>& p, int item, const T* first)
      : p_(p),
        item_(item),
        channel_(::min(lane() * kPack<T>, p.head_dim - kPack<T>)),
        value_(reinterpret_cast<const uint4*>(first + channel_)),
        first_point_(item * p.points) {}

  __device__ static int lane() { return threadIdx.x % Lanes; }

  // Adds `Lanes` points out of every `stride`, starting at `begin`. The loads of `PointsInFlight`
  // points are issued together.
  template <int PointsInFlight, class GeometryOf>
  __device__ void add_points(int begin, int stride, const GeometryOf& geometry_of) {
    RawPoint raw = fetch(begin + lane());
    for (int round = 0; round < p_.points; round += stride) {
      const int point = round + begin + lane();
      const Window mine(p_.locations.value(raw.location, 0), p_.locations.value(raw.location, 1),
                        point < p_.points ? p_.weights.value(raw.weight) : 0,
                        geometry_of(::min(point, p_.points - 1)), p_.pixel_packs);
      if (round + stride < p_.points) raw = fetch(point + stride);
      __syncwarp();
      weights_of(lane()) = mine.weights;
      __syncwarp();
      constexpr int kUnrolled = Lanes < CudaTuning::kPointUnroll ? Lanes : CudaTuning::kPointUnroll;
      constexpr int kTogether = PointsInFlight < kUnrolled ? PointsInFlight : kUnrolled;
#pragma unroll 1
      for (int first_lane = 0; first_lane < Lanes && round + first_lane < p_.points;
           first_lane += kUnrolled) {
#pragma unroll
        for (int i = 0; i < kUnrolled; i += kTogether) add_windows<kTogether>(mine, first_lane + i);
      }
    }
  }

  // A butterfly reduction over the `splits` groups of lanes that divided the item's points.
  __device__ void reduce_splits(int splits) {
    for (int distance = Lanes; distance < Lanes * splits; distance *= 2) {
      for (int c = 0; c < kPack<T>; ++c) sums_[c] += __shfl_xor_sync(~0U, sums_[c], distance);
    }
  }

  __device__ void store() const {
    if (channel_ != lane() * kPack<T>) return;
    if (!isnan(sums_.total()))
      return store_pack(p_.y + int64_t{item_} * p_.head_dim + channel_, sums_);
    // The slow path, from the definition. It stays inline because ptxas 13.0 loses uniform
    // registers across a call that only some lanes make.
#pragma unroll 1
    for (int c = 0; c < kPack<T>; ++c) p_.attend(item_, channel_ + c);
  }

 private:
  // Lanes exchange their weights through shared memory, where one 16-byte read replaces four
  // shuffles. The slots are swizzled, so that the reads are free of bank conflicts.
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
    // Keeps the compiler from delaying the loads to save registers.
    if constexpr (Count > 1) __syncwarp();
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
