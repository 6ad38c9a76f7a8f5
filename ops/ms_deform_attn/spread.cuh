// The kernel for few queries. It is bound by latency, so an item's points are spread over lanes,
// and each lane has all its loads under way at once.
#pragma once

#include "share.cuh"

namespace opgraft::attention {

inline constexpr int kSpreadThreads = 64;

struct Spread {
  Divisor ways;  // Groups of lanes that share an item's points: a power of two, within a warp.
  Divisor heads;
  Divisor queries;
  Divisor points_per_level;
};

template <class T, int Lanes, int Loads>
__global__ void __launch_bounds__(kSpreadThreads, Loads == 4 ? 10 : 16)
    attend_spread(const __grid_constant__ Problem<T> p, const __grid_constant__ Spread spread) {
  int item = blockIdx.x * (kSpreadThreads / Lanes) + threadIdx.x / Lanes;
  const int way = spread.ways.pop(item);
  int image = ::min(item, p.items() - 1);
  const int head = spread.heads.pop(image);
  const int query = spread.queries.pop(image);
  Share<T, Lanes> share(p, image, query, head);
  share.template add_points<Loads>(way * Lanes, spread.ways * Lanes, [&](int point) {
    return p.level(p.points_per_level > 0 ? spread.points_per_level.divide(point)
                                          : p.level_of(point));
  });
  share.gather(spread.ways);
  if (item < p.items() && way == 0) share.store();
}

}  // namespace opgraft::attention
