// Chooses a CUDA kernel.
#include <algorithm>
#include <numeric>

#include "banded.cuh"
#include "spread.cuh"

namespace opgraft::attention {
namespace {

template <class T, int Lanes>
void launch_banded(const Cuda& ctx, const Problem<T>& p) {
  const int sharers = std::gcd(p.heads, std::max(8 / Lanes, 1));
  const int count = p.items() / sharers;
  const int per_warp = kWarp / Lanes / sharers;
  const int per_block = round_up(divide_up(count, 1 * multiprocessors()), per_warp);
  const Turns turns{count, per_block, 16, sharers, p.queries, p.heads / sharers};
  ctx.launch({divide_up(count, per_block), kBandedThreads}, attend_banded<T, Lanes>, p, turns);
}

template <class T, int Lanes>
void launch_spread(const Cuda& ctx, const Problem<T>& p) {
  // More ways shorten a thread's chain of loads, until the threads no longer all run at once.
  const int64_t enough = 320 * multiprocessors();
  const int64_t threads = int64_t{p.items()} * Lanes;
  int ways = 1;
  while (Lanes * ways < std::min(kWarp, p.points) && threads * ways < enough) ways *= 2;
  const Spread spread{ways, p.heads, p.queries, std::max(p.points_per_level, 1)};
  ctx.launch({divide_up(threads * ways, kSpreadThreads), kSpreadThreads},
             4 == 4 ? attend_spread<T, Lanes, 4> : attend_spread<T, Lanes, 2>, p, spread);
}

// With the fewest lanes that hold a head's channels.
template <class T, int Lanes = 2>
void launch(const Cuda& ctx, const Problem<T>& p) {
  if constexpr (Lanes < kWarp) {
    if (Lanes * kPack<T> < p.depth) return launch<T, 2 * Lanes>(ctx, p);
  }
  const bool fills_gpu = int64_t{p.items()} * Lanes >= int64_t{kBandedThreads} * multiprocessors();
  const bool fits_table = std::max(p.points, p.levels) <= kMostBandedPoints;
  fills_gpu&& fits_table ? launch_banded<T, Lanes>(ctx, p) : launch_spread<T, Lanes>(ctx, p);
}

template <class T>
struct EachChannel {
  Problem<T> p;
  __device__ void operator()(int64_t i) const { p.attend(int(i / p.depth), int(i % p.depth)); }
};

}  // namespace

template <class T>
void attend(const Cuda& ctx, const Problem<T>& p) {
  const bool fills_packs = starts_packs(p.value, p.depth) && starts_packs(p.y, p.depth);
  if (fills_packs && p.depth <= kWarp * kPack<T> && p.pixels > 1 && p.points > 0) {
    return launch(ctx, p);
  }
  ctx.for_each(int64_t{p.items()} * p.depth, EachChannel<T>{p});
}

template void attend(const Cuda&, const Problem<float>&);
template void attend(const Cuda&, const Problem<half>&);
template void attend(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::attention
