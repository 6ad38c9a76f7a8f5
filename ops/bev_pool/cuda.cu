// The CUDA kernel. Each cell has one writer, so there are no atomics and the sums have one order.
//
// A warp takes an interval. Its lanes load 32 points at once, and then groups of lanes each add a
// share of their rows. The cells near a camera have hundreds of points: a whole block takes those.
#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::bev {
namespace {

constexpr int kWarps = 8;

template <class T, int Lanes>
class Warp {
 public:
  __device__ explicit Warp(const Problem<T>& p)
      : p_(p), channel_((blockIdx.y * Lanes + lane() % Lanes) * kPack<T>) {}

  __device__ static int lane() { return threadIdx.x % kWarp; }

  // Of 32 points in every `stride`.
  __device__ Values<kPack<T>> sum(int begin, int end, int stride) const {
    const T* features = p_.features + ::min(channel_, p_.channels - kPack<T>);
    const auto fetch = [&](int index) { return index < end ? p_.point(index) : Point{0, -1}; };
    Values<kPack<T>> sums{};
    Point next = fetch(begin + lane());
    for (; begin < end; begin += stride) {
      const Point own = next;
      const T weight = own.row >= 0 ? p_.depth[own.depth] : T(0);
      for (int some = 0; some < ::min(kWarp, end - begin); some += kLoads * kWays) {
        uint4 packs[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          const int row = __shfl_sync(~0U, own.row, some + i * kWays + lane() / Lanes);
          packs[i] = row >= 0 ? load_pack(advance(features, row * p_.channels)) : uint4{};
        }
        if (some == 0) next = fetch(begin + stride + lane());
#pragma unroll
        for (int i = 0; i < kLoads; ++i) {
          sums.add(__shfl_sync(~0U, float(weight), some + i * kWays + lane() / Lanes),
                   widen<T>(packs[i]));
        }
      }
    }
    for (int apart = Lanes; apart < kWarp; apart *= 2) {
      for (int c = 0; c < kPack<T>; ++c) sums[c] += __shfl_xor_sync(~0U, sums[c], apart);
    }
    return sums;
  }

  __device__ void store(int cell, const Values<kPack<T>>& sums) const {
    if (cell < 0 || lane() >= Lanes || channel_ >= p_.channels) return;
    store_pack(p_.y + int64_t{cell} * p_.channels + channel_, sums);
  }

 private:
  static constexpr int kWays = kWarp / Lanes;
  static constexpr int kLoads = 4;

  const Problem<T>& p_;
  int channel_;
};

template <class T, int Lanes>
__global__ void __launch_bounds__(kWarps* kWarp, 4)
    pool_intervals(const __grid_constant__ Problem<T> p, int longest, int strided) {
  __shared__ Interval long_spans[kWarps];
  __shared__ Values<kPack<T>> parts[kWarps][Lanes];
  const Warp<T, Lanes> warp(p);
  const int own = threadIdx.x / kWarp;
  // Long intervals lie side by side, and this deals them to different blocks.
  const int index = strided ? own * gridDim.x + blockIdx.x : blockIdx.x * kWarps + own;
  const Interval span = index < p.intervals ? p.span(index) : Interval{};
  const bool is_long = span.end - span.begin > longest;
  if (warp.lane() == 0) long_spans[own] = is_long ? span : Interval{};
  const bool has_long = __syncthreads_or(is_long) != 0;

  const int cell = p.cell_of(span);
  Values<kPack<T>> sums{};
  if (!is_long) sums = warp.sum(span.begin, span.end, kWarp);
  for (int other = 0; has_long && other < kWarps; ++other) {
    const Interval shared = long_spans[other];
    if (shared.begin == shared.end) continue;
    const auto part = warp.sum(shared.begin + own * kWarp, shared.end, kWarps * kWarp);
    if (warp.lane() < Lanes) parts[own][warp.lane()] = part;
    __syncthreads();
    for (int i = 0; own == other && i < kWarps; ++i) sums.add(1, parts[i][warp.lane() % Lanes]);
    __syncthreads();
  }
  wait_for_earlier_kernel();
  warp.store(cell, sums);
}

// With the fewest lanes that hold the channels.
template <class T, int Lanes = 4>
void launch(const Cuda& ctx, const Problem<T>& p) {
  if constexpr (Lanes < kWarp) {
    if (Lanes * kPack<T> < p.channels) return launch<T, 2 * Lanes>(ctx, p);
  }
  const Extent3 blocks{divide_up(p.intervals, kWarps), divide_up(p.channels, Lanes * kPack<T>)};
  ctx.launch({blocks, kWarps * kWarp, 0, /*starts_early=*/true}, pool_intervals<T, Lanes>, p, 96,
             1);
}

template <class T>
struct EachChannel {
  Problem<T> p;

  __device__ void operator()(int64_t i) const {
    const Interval span = p.span(int(i / p.channels));
    if (const int cell = p.cell_of(span); cell >= 0)
      p.pool_channel(span, cell, int(i % p.channels));
  }
};

}  // namespace

template <class T>
void pool(const Cuda& ctx, const Problem<T>& p) {
  const int64_t outputs = int64_t{p.cells} * p.channels;
  if (starts_packs(p.features, p.channels) && starts_packs(p.y, p.channels)) {
    clear(ctx, reinterpret_cast<uint4*>(p.y), outputs / kPack<T>);
    return launch(ctx, p);
  }
  clear(ctx, p.y, outputs);
  ctx.for_each(int64_t{p.intervals} * p.channels, EachChannel<T>{p});
}

template void pool(const Cuda&, const Problem<float>&);
template void pool(const Cuda&, const Problem<half>&);
template void pool(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::bev
