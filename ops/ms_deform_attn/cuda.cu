// Chooses a CUDA kernel.
#include <algorithm>
#include <numeric>

#include "banded.cuh"
#include "spread.cuh"

namespace opgraft::attention {
namespace {

template <int Lanes, class T>
Order order_for(const Problem<T>& p) {
  const int sharers = std::gcd(p.heads, std::max(8 / Lanes, 1));
  return {sharers, p.queries, p.heads / sharers};
}

// The size of equal parts that fill whole waves of blocks: at most `most`, in whole `unit`s.
int per_block(int64_t count, int most, int unit) {
  const int64_t blocks = divide_up(count, most * multiprocessors()) * multiprocessors();
  return round_up(int((count + blocks - 1) / blocks), unit);
}

template <class T, int Lanes>
void launch_banded(const Cuda& ctx, const Problem<T>& p) {
  const Order order = order_for<Lanes>(p);
  const int count = p.items() / order.sharers;
  const Turns turns{order, count, per_block(count, kBandedThreads, kWarp / Lanes / order.sharers)};
  ctx.launch({divide_up(count, turns.per_block), kBandedThreads}, attend_banded<T, Lanes>, p,
             turns);
}

template <class T, int Lanes>
void launch_spread(const Cuda& ctx, const Problem<T>& p) {
  // More ways shorten a thread's chain of loads, until the threads no longer all run at once.
  const int64_t enough = int64_t{kSpreadThreads} * multiprocessors();
  const int64_t threads = int64_t{p.items()} * Lanes;
  int ways = 1;
  while (Lanes * ways < std::min(kWarp, p.points) && threads * ways < enough) ways *= 2;
  const Spread spread{order_for<Lanes>(p), ways, std::max(p.points_per_level, 1)};
  const int size = per_block(threads * ways, kSpreadThreads, kWarp);
  ctx.launch({divide_up(threads * ways, size), size}, attend_spread<T, Lanes>, p, spread);
}

// With the fewest lanes that hold a head's channels.
template <class T, int Lanes = 2>
void launch(const Cuda& ctx, const Problem<T>& p) {
  if constexpr (Lanes < kWarp) {
    if (Lanes * kPack<T> < p.depth) return launch<T, 2 * Lanes>(ctx, p);
  }
  const bool fills_gpu = int64_t{p.items()} * Lanes >= int64_t{kBandedThreads} * multiprocessors();
  const bool fits_table = std::max(p.points, p.levels) <= kMostBandedPoints &&
                          int64_t{p.images} * p.pixels * p.heads <= INT32_MAX;
  if (fills_gpu && fits_table) return launch_banded<T, Lanes>(ctx, p);
  launch_spread<T, Lanes>(ctx, p);
}

template <class T>
struct EachChannel {
  Problem<T> p;
  __device__ void operator()(int64_t i) const { p.attend(int(i / p.depth), int(i % p.depth)); }
};

}  // namespace

template <class T>
void attend(const Cuda& ctx, const Problem<T>& p) {
  const bool fills_packs = is_pack_aligned(p.value, p.depth) && is_pack_aligned(p.y, p.depth) &&
                           p.locations.is_pair_aligned();
  const bool fits_lanes = p.depth <= kWarp * kPack<T> && int64_t{p.items()} * p.points <= INT32_MAX;
  if (fills_packs && fits_lanes && p.pixels > 1 && p.points > 0) {
    Problem<T> packed = p;
    packed.pixel_packs = p.pixel_stride() / kPack<T>;
    return launch(ctx, packed);
  }
  ctx.for_each(int64_t{p.items()} * p.depth, EachChannel<T>{p});
}

template void attend(const Cuda&, const Problem<float>&);
template void attend(const Cuda&, const Problem<half>&);
template void attend(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::attention
