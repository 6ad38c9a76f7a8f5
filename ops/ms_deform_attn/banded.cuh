// The kernel for many queries. It is bound by the L1 cache, so a block walks neighbouring queries
// of as few heads as fill a cache line.
#pragma once

#include "share.cuh"

namespace opgraft::attention {

inline constexpr int kBandedThreads = 1024;
inline constexpr int kMostBandedPoints = 128;

// A turn is one query of `sharers` adjacent heads. Blocks get equal runs of turns.
struct Turns {
  int count;
  int per_block;
  int band_rows;
  Divisor sharers;
  Divisor queries;
  Divisor teams;  // Of heads that share.
};

struct LevelTable {
  Level of_point[kMostBandedPoints];
  Level levels[kMostBandedPoints];
  bool is_pyramid;  // Whether the queries seem to be the pixels themselves, as in an encoder.

  template <class T>
  __device__ void fill(const Problem<T>& p) {
    const int i = threadIdx.x;
    if (i < p.points) of_point[i] = p.level(p.level_of(i));
    if (i < p.levels) levels[i] = p.level(i);
    __syncthreads();
    if (i == 0) {
      int end = 0;
      for (int l = 0; l < p.levels && levels[l].start == end; ++l) {
        end += levels[l].height * levels[l].width;
      }
      is_pyramid = end == p.queries;
    }
    __syncthreads();
  }

  // A permutation, which makes consecutive turns neighbours in both directions.
  __device__ int query_at(int index, int band_rows) const {
    if (!is_pyramid) return index;
    const Level* level = levels;
    while (index >= level->start + level->height * level->width) ++level;
    const Pixel at =
        in_block_order(index - level->start, level->height, level->width, band_rows, 1);
    return level->start + at.y * level->width + at.x;
  }
};

template <class T, int Lanes>
__global__ void __launch_bounds__(kBandedThreads, 1)
    attend_banded(const __grid_constant__ Problem<T> p, const __grid_constant__ Turns turns) {
  __shared__ LevelTable table;
  table.fill(p);

  int slot = threadIdx.x / Lanes;
  const int sharer = turns.sharers.pop(slot);
  const int slots = turns.sharers.divide(blockDim.x / Lanes);
  const int begin = blockIdx.x * turns.per_block;
  const int end = ::min(begin + turns.per_block, turns.count);
  for (int turn = begin + slot; __any_sync(~0U, turn < end); turn += slots) {
    int image = ::min(turn, end - 1);
    const int query = table.query_at(turns.queries.pop(image), turns.band_rows);
    const int head = turns.teams.pop(image) * turns.sharers + sharer;
    Share<T, Lanes> share(p, image, query, head);
    share.template add_points<1>(0, Lanes, [&](int point) { return table.of_point[point]; });
    if (turn < end) share.store();
  }
}

}  // namespace opgraft::attention
