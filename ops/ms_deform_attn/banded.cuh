// The kernel for many queries. It is bound by the L1 cache, so a block walks neighbouring ones.
#pragma once

#include "share.cuh"

namespace opgraft::attention {

inline constexpr int kBandedThreads = 1024;
inline constexpr int kBandRows = 16;
inline constexpr int kMostBandedPoints = 128;

// Blocks get equal runs, of at most a turn for each thread.
struct Turns : Order {
  int count;
  int per_block;
};

struct LevelTable {
  Grid of_point[kMostBandedPoints];
  Level levels[kMostBandedPoints];
  bool is_pyramid;  // Whether the queries seem to be the pixels themselves, as in an encoder.

  template <class T>
  __device__ void fill(const Problem<T>& p) {
    const int i = threadIdx.x;
    if (i < p.points) of_point[i] = Grid(p.level(p.level_of(i)));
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
  __device__ int query_at(int index, const Turns& turns) const {
    if (!is_pyramid) return index;
    index = balanced(index, turns.per_block, turns.queries);
    const Level* level = levels;
    while (index >= level->start + level->height * level->width) ++level;
    const Pixel at =
        in_block_order(index - level->start, level->height, level->width, kBandRows, 1);
    return level->start + at.y * level->width + at.x;
  }

  // The queries of coarse levels share fewer pixels and take longer, so each run gets some.
  __device__ int balanced(int index, int run, int queries) const {
    const int64_t fine = levels[0].height * levels[0].width;
    const int begin = index - index % run;
    const int fine_before = int(begin * fine / queries);
    const int fine_through = int(::min(begin + run, queries) * fine / queries);
    const int place = fine_before + index - begin;
    return place < fine_through ? place : int(fine) + index - fine_through;
  }
};

template <class T, int Lanes>
__global__ void __launch_bounds__(kBandedThreads, 1)
    attend_banded(const __grid_constant__ Problem<T> p, const __grid_constant__ Turns turns) {
  // The first of each turn. Small, since past 32 KiB shared memory takes more of the L1 cache.
  struct alignas(8) Head {
    int row;  // Of `value` as [-1, depth].
    int item;
  };
  __shared__ Head heads[kBandedThreads];
  __shared__ LevelTable table;
  table.fill(p);

  int slot = threadIdx.x / Lanes;
  const int sharer = turns.sharers.divmod(slot);
  const int slots = turns.sharers.divide(blockDim.x / Lanes);
  const int begin = blockIdx.x * turns.per_block;
  const int count = ::min(turns.per_block, turns.count - begin);
  if (threadIdx.x < count) {
    int image = begin + threadIdx.x;
    const int query = table.query_at(turns.queries.divmod(image), turns);
    const int head = turns.teams.divmod(image) * turns.sharers;
    heads[threadIdx.x] = {image * p.pixels * p.heads + head,
                          (image * p.queries + query) * p.heads + head};
  }
  __syncthreads();

  for (int turn = slot; __any_sync(~0U, turn < count); turn += slots) {
    const Head first = heads[::min(turn, count - 1)];
    Share<T, Lanes, kBandedThreads> share(p, first.item + sharer,
                                          p.value + int64_t{first.row + sharer} * p.depth);
    share.template add_points<1>(0, Lanes, [&](int point) { return table.of_point[point]; });
    if (turn < count) share.store();
  }
}

}  // namespace opgraft::attention
