// The kernel for few queries. It is bound by latency, so an item's points are spread over lanes,
// and each lane has all its loads under way at once.
#pragma once

#include "share.cuh"

namespace opgraft::attention {

inline constexpr int kSpreadThreads = 320;

struct Spread : Order {
  FastDivmod ways;  // Groups of lanes that share an item's points: a power of two, within a warp.
  FastDivmod points_per_level;
};

template <class T, int Lanes>
__global__ void __launch_bounds__(kSpreadThreads, 2)
    attend_spread(const __grid_constant__ Problem<T> p, const __grid_constant__ Spread spread) {
  int index = blockIdx.x * (blockDim.x / Lanes) + threadIdx.x / Lanes;
  const int way = spread.ways.divmod(index);
  int image = ::min(index, p.items() - 1);
  const int sharer = spread.sharers.divmod(image);
  const int query = spread.queries.divmod(image);
  const int head = spread.teams.divmod(image) * spread.sharers + sharer;
  Share<T, Lanes, kSpreadThreads> share(p, (image * p.queries + query) * p.heads + head,
                                        p.value_at(image, head));
  share.template add_points<4>(way * Lanes, spread.ways * Lanes, [&](int point) {
    const bool is_listed = p.points_per_level == 0;
    return Grid(p.level(is_listed ? p.level_of(point) : spread.points_per_level.divide(point)));
  });
  share.gather(spread.ways);
  if (index < p.items() && way == 0) share.store();
}

}  // namespace opgraft::attention
