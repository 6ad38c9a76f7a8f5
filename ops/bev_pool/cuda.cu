// The CUDA kernel. Each cell has one writer, so there are no atomics and the sums have one order.
#include <algorithm>

#include "pieces.cuh"
#include "portion.cuh"

namespace opgraft::bev {
namespace {

static_assert(kThreads >= 2 * kProbes);

// The lanes of a group hold a pack of channels each.
template <class T, class Index>
__device__ void pool_table(const Problem<T, Index>& p, const Table& table) {
  using Sums = Values<kPack<T>>;
  // What a group adds to an interval that an earlier one has begun, and will write.
  alignas(16) __shared__ Sums leads[kGroups][kLanes];
  const int pack = blockIdx.y * kLanes + member();
  const int row_packs = p.channels / kPack<T>;
  const uint4* features =
      advance(reinterpret_cast<const uint4*>(p.features), ::min(pack, row_packs - 1));
  const int run = int(divide_up(table.pieces(), kGroups));
  Cursor cursor(table, run);
  bool is_lead = cursor.is_within_interval();
  Sums sums{};
  int cell = -1;
  const auto hand_over = [&] {
    if (is_lead) {
      leads[group()][member()] = sums;
    } else if (cell >= 0 && pack < row_packs) {
      store_pack(p.y + int64_t{cell} * p.channels + pack * kPack<T>, sums);
    }
  };

  Piece next = cursor.next(p);
  for (int turn = 0; turn < run; ++turn) {
    const Piece piece = next;
    const T depth = piece.point.row >= 0 ? p.depth[piece.point.depth] : T(0);
    uint4 packs[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const int offset = __shfl_sync(~0U, piece.point.row * row_packs, i, kLanes);
      const uint4* from = advance(features, offset);
      packs[i] = offset >= 0 ? __ldg(from) : uint4{};
    }
    next = cursor.next(p);
    const float weight = depth;
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      sums.add(__shfl_sync(~0U, weight, i, kLanes), widen<T>(packs[i]));
    if (turn == 0) pdl_wait();
    cell = piece.cell;
    if (!piece.closes) continue;
    hand_over();
    is_lead = false;
    sums = {};
  }

  if (is_lead) hand_over();
  __syncthreads();
  int lacking = cursor.pieces_to_close();
  if (is_lead || lacking == 0) return;
  for (int later = group() + 1; lacking > 0; lacking -= run) sums.add(1, leads[later++][member()]);
  hand_over();
}

template <class T, class Index>
__global__ void __launch_bounds__(kThreads, 1)
    pool_intervals(const __grid_constant__ Problem<T, Index> p, int64_t work_per_block) {
  __shared__ Table table;
  const Interval portion = find_portion(p, work_per_block);
  for (int first = portion.begin; first < portion.end; first += kThreads) {
    const int count = ::min(portion.end - first, kThreads);
    table.fill(threadIdx.x < count ? p.span(first + threadIdx.x) : Interval{}, count);
    pool_table(p, table);
  }
  pdl_wait();  // Even with nothing to write, or the call could end before the zeros.
}

template <class T, class Index>
struct EachChannel {
  Problem<T, Index> p;

  __device__ void operator()(int64_t i) const {
    const Interval span = p.span(int(i / p.channels));
    if (const int cell = p.cell_of(span); cell >= 0)
      p.pool_channel(span, cell, int(i % p.channels));
  }
};

}  // namespace

template <class T, class Index>
void pool(const Cuda& ctx, const Problem<T, Index>& p) {
  const int64_t outputs = int64_t{p.cells} * p.channels;
  const int parts = divide_up(p.channels, kLanes * kPack<T>);
  if (parts <= UINT16_MAX && is_pack_aligned(p.features, p.channels) &&
      is_pack_aligned(p.y, p.channels)) {
    clear(ctx, reinterpret_cast<uint4*>(p.y), outputs / kPack<T>);
    const int blocks = std::max(multiprocessors() / parts, 1);
    const int64_t work = p.points + kIntervalCost * p.intervals;
    return ctx.launch({{blocks, parts}, kThreads, 0, kProgrammaticDependentLaunch},
                      pool_intervals<T, Index>, p, work / blocks + 1);
  }
  clear(ctx, p.y, outputs);
  ctx.for_each(int64_t{p.intervals} * p.channels, EachChannel<T, Index>{p});
}

template void pool(const Cuda&, const Problem<float, int32_t>&);
template void pool(const Cuda&, const Problem<float, int64_t>&);
template void pool(const Cuda&, const Problem<half, int32_t>&);
template void pool(const Cuda&, const Problem<half, int64_t>&);
template void pool(const Cuda&, const Problem<bfloat16, int32_t>&);
template void pool(const Cuda&, const Problem<bfloat16, int64_t>&);

}  // namespace opgraft::bev
