// What both CUDA kernels do for an item. Its channels lie across lanes, 16 bytes in each. Every
// lane prepares one point, and then the lanes share them.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::attention {

// A point's taps, moved inside its level, with the weight 0 for a pixel that is no tap. If that
// pixel is not finite the sum becomes NaN, and is computed again from the definition.
struct Window {
  int rows[2];  // Where each pair of taps begins, in packs from the first pixel.
  float weights[4];

  __device__ Window(float u, float v, float weight, const Level& level, int packs_per_pixel) {
    float across[2];
    float down[2];
    const int left = along(u, level.width, across);
    const int top = along(v, level.height, down);
    if (level.width < 2 || level.height < 2) weight = NAN;
    const bool is_used = weight == weight;
    rows[0] = is_used ? (level.start + top * level.width + left) * packs_per_pixel : 0;
    rows[1] = is_used ? rows[0] + level.width * packs_per_pixel : 0;
    for (int tap = 0; tap < 4; ++tap) weights[tap] = down[tap / 2] * weight * across[tap % 2];
  }

 private:
  // Saturating turns the weights of a NaN into 0.
  __device__ static int along(float location, int size, float (&weights)[2]) {
    const float position = location * float(size) - 0.5F;
    const int first = ::max(::min(__float2int_rd(position), size - 2), 0);
    const float past = position - float(first);
    weights[0] = __saturatef(1 - fabsf(past));
    weights[1] = __saturatef(1 - fabsf(past - 1));
    return first;
  }
};

// A point as it lies in memory.
struct RawPoint {
  uint32_t u;
  uint32_t v;
  uint32_t weight;
};

// One lane's share of an item. Lanes beyond the head's channels repeat the last, and store nothing.
template <class T, int Lanes>
class Share {
 public:
  __device__ Share(const Problem<T>& p, int image, int query, int head)
      : p_(p),
        item_((image * p.queries + query) * p.heads + head),
        channel_(::min(lane() * kPack<T>, p.depth - kPack<T>)),
        left_(reinterpret_cast<const uint4*>(p.value_at(image, head) + channel_)),
        right_(left_ + packs_per_pixel()) {}

  __device__ static int lane() { return threadIdx.x % Lanes; }

  // Adds the points from `begin` on, `Lanes` of every `stride`, with `Loads` of them under way.
  template <int Loads, class LevelOf>
  __device__ void add_points(int begin, int stride, const LevelOf& level_of) {
    RawPoint raw = fetch(begin + lane());
    for (int round = 0; round < p_.points; round += stride) {
      const int point = round + begin + lane();
      const Window mine(p_.locations.value(raw.u), p_.locations.value(raw.v),
                        point < p_.points ? p_.weights.value(raw.weight) : 0,
                        level_of(::min(point, p_.points - 1)), packs_per_pixel());
      if (round + stride < p_.points) raw = fetch(point + stride);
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
    float total = 0;
    for (int c = 0; c < kPack<T>; ++c) total += sums_[c];
    if (!isnan(total)) return store_pack(p_.y + int64_t{item_} * p_.depth + channel_, sums_);
    // Inline: across a call that only some lanes make, ptxas 13.0 loses uniform registers.
#pragma unroll 1
    for (int c = 0; c < kPack<T>; ++c) p_.attend(item_, channel_ + c);
  }

 private:
  __device__ int packs_per_pixel() const { return unsigned(p_.pixel_stride()) / kPack<T>; }

  __device__ RawPoint fetch(int point) const {
    const int64_t index = int64_t{item_} * p_.points + ::min(point, p_.points - 1);
    return {p_.locations.bits(2 * index), p_.locations.bits(2 * index + 1), p_.weights.bits(index)};
  }

  template <int Count>
  __device__ void add_windows(const Window& mine, int first_lane) {
    uint4 packs[Count][4];
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int offset = __shfl_sync(~0U, mine.rows[row], first_lane + i, Lanes);
        packs[i][2 * row] = __ldg(advance(left_, offset));
        packs[i][2 * row + 1] = __ldg(advance(right_, offset));
      }
    }
    if constexpr (Count > 1) __syncwarp();  // Or the compiler saves registers by loading later.
#pragma unroll
    for (int i = 0; i < Count; ++i) {
#pragma unroll
      for (int tap = 0; tap < 4; ++tap) {
        const float weight = __shfl_sync(~0U, mine.weights[tap], first_lane + i, Lanes);
        sums_.add(weight, widen<T>(packs[i][tap]));
      }
    }
  }

  const Problem<T>& p_;
  int item_;
  int channel_;
  const uint4* left_;
  const uint4* right_;
  Values<kPack<T>> sums_{};
};

}  // namespace opgraft::attention
