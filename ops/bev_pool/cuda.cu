// The CUDA kernel. Each cell has one writer, so there are no atomics and the sums are
// deterministic.
#include <algorithm>

#include "chunks.cuh"
#include "partition.cuh"

namespace opgraft::bev {
namespace {

static_assert(kThreads >= 2 * kProbes);

// Sums the intervals of `table`, as a segmented reduction. Each lane of a group accumulates one
// pack of channels.
template <class T, class Index>
__device__ void pool_table(const Problem<T, Index>& p, const IntervalTable& table) {
  using Sums = Values<kPack<T>>;
  // If a group starts in the middle of an interval, its partial sum goes here. The group that
  // started that interval adds the partial sums and writes the cell.
  alignas(16) __shared__ Sums partial_sums[kGroups][kLanes];
  const int pack = blockIdx.y * kLanes + lane_in_group();
  const int row_packs = p.channels / kPack<T>;
  const uint4* features =
      advance(reinterpret_cast<const uint4*>(p.features), ::min(pack, row_packs - 1));
  const int chunks_per_group = int(divide_up(table.chunks(), kGroups));
  ChunkIterator iterator(table, chunks_per_group);
  bool is_partial = iterator.is_within_interval();
  Sums sums{};
  int cell = -1;
  const auto flush = [&] {
    if (is_partial) {
      partial_sums[group()][lane_in_group()] = sums;
    } else if (cell >= 0 && pack < row_packs) {
      store_pack(p.y + int64_t{cell} * p.channels + pack * kPack<T>, sums);
    }
  };

  Chunk next = iterator.next(p);
  for (int step = 0; step < chunks_per_group; ++step) {
    const Chunk chunk = next;
    const T depth = chunk.point.row >= 0 ? p.depth[chunk.point.depth] : T(0);
    uint4 packs[kLanes];
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const int offset = __shfl_sync(~0U, chunk.point.row * row_packs, i, kLanes);
      const uint4* from = advance(features, offset);
      packs[i] = offset >= 0 ? __ldg(from) : uint4{};
    }
    next = iterator.next(p);
    const float weight = depth;
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      sums.add(__shfl_sync(~0U, weight, i, kLanes), widen<T>(packs[i]));
    if (step == 0) pdl_wait();  // For the kernel that zeroes y.
    cell = chunk.cell;
    if (!chunk.ends_interval) continue;
    flush();
    is_partial = false;
    sums = {};
  }

  if (is_partial) flush();
  __syncthreads();
  int missing_chunks = iterator.chunks_left_in_interval();
  if (is_partial || missing_chunks == 0) return;
  for (int later = group() + 1; missing_chunks > 0; missing_chunks -= chunks_per_group)
    sums.add(1, partial_sums[later++][lane_in_group()]);
  flush();
}

template <class T, class Index>
__global__ void __launch_bounds__(kThreads, 1)
    pool_intervals(const __grid_constant__ Problem<T, Index> p, int64_t work_per_block) {
  __shared__ IntervalTable table;
  const Interval range = find_block_range(p, work_per_block);
  for (int first = range.begin; first < range.end; first += kThreads) {
    const int count = ::min(range.end - first, kThreads);
    table.fill(threadIdx.x < count ? p.span(first + threadIdx.x) : Interval{}, count);
    pool_table(p, table);
  }
  // Needed even with nothing to write, or the call could end before y has been zeroed.
  pdl_wait();
}

// The fallback for rows that are not aligned to packs: one thread per interval and channel.
template <class T, class Index>
struct PoolOneChannel {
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
  const int channel_tiles = divide_up(p.channels, kLanes * kPack<T>);
  if (channel_tiles <= UINT16_MAX && is_pack_aligned(p.features, p.channels) &&
      is_pack_aligned(p.y, p.channels)) {
    clear(ctx, reinterpret_cast<uint4*>(p.y), outputs / kPack<T>);
    const int blocks = std::max(multiprocessors() / channel_tiles, 1);
    const int64_t work = p.points + CudaTuning::kIntervalCost * p.intervals;
    return ctx.launch({{blocks, channel_tiles}, kThreads, 0, kProgrammaticDependentLaunch},
                      pool_intervals<T, Index>, p, work / blocks + 1);
  }
  clear(ctx, p.y, outputs);
  ctx.for_each(int64_t{p.intervals} * p.channels, PoolOneChannel<T, Index>{p});
}

template void pool(const Cuda&, const Problem<float, int32_t>&);
template void pool(const Cuda&, const Problem<float, int64_t>&);
template void pool(const Cuda&, const Problem<half, int32_t>&);
template void pool(const Cuda&, const Problem<half, int64_t>&);
template void pool(const Cuda&, const Problem<bfloat16, int32_t>&);
template void pool(const Cuda&, const Problem<bfloat16, int64_t>&);

}  // namespace opgraft::bev
