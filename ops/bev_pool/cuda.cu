// The CUDA kernel. Each cell has one writer, so there are no atomics and the sums have one order.
//
// Cells near a camera have hundreds of points, and most have a few. So a block cuts its intervals
// into short pieces, which groups of lanes sum in rounds. Then each cell's group adds its pieces.
#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::bev {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 8;
constexpr int kGroups = kThreads / kLanes;
constexpr int kPiece = 16;
static_assert(kGroups == kWarp);

// The lanes of a group hold the channels. Every warp holds all intervals of its block, one in a
// lane.
template <class T>
class Block {
 public:
  __device__ explicit Block(const Problem<T>& p)
      : p_(p), channel_((blockIdx.y * kLanes + member()) * kPack<T>) {
    // Long intervals lie side by side, and this deals them to different blocks.
    const int index = lane() * gridDim.x + blockIdx.x;
    span_ = index < p.intervals ? p.span(index) : Interval{};
    pieces_ = divide_up(span_.end - span_.begin, kPiece);
    through_ = warp_running_sum(pieces_);
  }

  __device__ void run() {
    __shared__ float4 parts[2][kGroups][kPack<T> / 4][kLanes];
    const int cell = __shfl_sync(~0U, p_.cell_of(span_), group());
    const int last = __shfl_sync(~0U, through_, group());
    const int first = last - __shfl_sync(~0U, pieces_, group());
    const int pieces = __shfl_sync(~0U, through_, kWarp - 1);
    Values<kPack<T>> sums{};
    Piece next = fetch(0);
    for (int round = 0; round < pieces; round += kGroups) {
      const Piece piece = next;
      if (round + kGroups < pieces) next = fetch(round + kGroups);
      auto& staged = parts[round / kGroups % 2];
      const auto part = bit_cast<Pack<float4, kPack<T> / 4>>(sum(piece));
      for (int i = 0; i < kPack<T> / 4; ++i) staged[group()][i][member()] = part.items[i];
      __syncthreads();
      for (int each = ::max(first - round, 0); each < ::min(last - round, kGroups); ++each) {
        Pack<float4, kPack<T> / 4> term;
        for (int i = 0; i < kPack<T> / 4; ++i) term.items[i] = staged[each][i][member()];
        sums.add(1, bit_cast<Values<kPack<T>>>(term));
      }
    }
    wait_for_earlier_kernel();
    if (cell >= 0 && channel_ < p_.channels)
      store_pack(p_.y + int64_t{cell} * p_.channels + channel_, sums);
  }

 private:
  static constexpr int kHeld = divide_up(kPiece, kLanes);
  struct Piece {
    Point points[kHeld];
    int length;
  };

  __device__ static int lane() { return threadIdx.x % kWarp; }
  __device__ static int member() { return threadIdx.x % kLanes; }
  __device__ static int group() { return threadIdx.x / kLanes; }

  // This group's piece of a round.
  __device__ Piece fetch(int round) const {
    int owner = 0;
    for (int way = 0; way < kWarp / kLanes; ++way) {
      const int before =
          __popc(__ballot_sync(~0U, through_ <= round + group() - lane() / kLanes + way));
      if (way == lane() / kLanes) owner = before;
    }
    const int skipped = round + group() - __shfl_sync(~0U, through_ - pieces_, owner);
    const int begin = __shfl_sync(~0U, span_.begin, owner) + (owner < kWarp ? skipped * kPiece : 0);
    const int end = __shfl_sync(~0U, span_.end, owner);
    Piece piece{{}, owner < kWarp ? ::min(end - begin, kPiece) : 0};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int index = i * kLanes + member();
      piece.points[i] = index < piece.length ? p_.point(begin + index) : Point{0, -1};
    }
    return piece;
  }

  __device__ Values<kPack<T>> sum(const Piece& piece) const {
    const T* features = p_.features + ::min(channel_, p_.channels - kPack<T>);
    T weights[kHeld];
    for (int i = 0; i < kHeld; ++i)
      weights[i] = piece.points[i].row >= 0 ? p_.depth[piece.points[i].depth] : T(0);
    Values<kPack<T>> sums{};
#pragma unroll
    for (int first = 0; first < kPiece; first += kLanes) {
      if (!__any_sync(~0U, first < piece.length)) break;
      uint4 packs[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        const int row = __shfl_sync(~0U, piece.points[first / kLanes].row, first + i, kLanes);
        packs[i] = row >= 0 ? load_pack(advance(features, row * p_.channels)) : uint4{};
      }
      const float weight = weights[first / kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i)
        sums.add(__shfl_sync(~0U, weight, first + i, kLanes), widen<T>(packs[i]));
    }
    return sums;
  }

  const Problem<T>& p_;
  int channel_;
  Interval span_;
  int pieces_;
  int through_;  // The pieces of the intervals up to and with this lane's.
};

template <class T>
__global__ void __launch_bounds__(kThreads, 3)
    pool_intervals(const __grid_constant__ Problem<T> p) {
  Block<T>(p).run();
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
  // The pieces are counted in 32 bits, even if all intervals overlap.
  const bool fits_grid = p.points < INT32_MAX / 4 && p.channels <= 1 << 20;
  if (fits_grid && starts_packs(p.features, p.channels) && starts_packs(p.y, p.channels)) {
    clear(ctx, reinterpret_cast<uint4*>(p.y), outputs / kPack<T>);
    const Extent3 blocks{divide_up(p.intervals, kGroups), divide_up(p.channels, kLanes * kPack<T>)};
    return ctx.launch({blocks, kThreads, 0, /*starts_early=*/true}, pool_intervals<T>, p);
  }
  clear(ctx, p.y, outputs);
  ctx.for_each(int64_t{p.intervals} * p.channels, EachChannel<T>{p});
}

template void pool(const Cuda&, const Problem<float>&);
template void pool(const Cuda&, const Problem<half>&);
template void pool(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::bev
