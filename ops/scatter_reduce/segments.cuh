// Reduces segments of rows without atomics, so on one GPU an input always gives the same bits.
//
// In a block, threadIdx.x selects one or two vectors of channels, and threadIdx.y a segment and a
// lane within it. The work is balanced in three steps: the number of lanes follows the mean length
// of a segment; a much longer one is reduced by its whole block; and where it covers whole chunks
// of rows, it takes their totals from another kernel, which has a block for each chunk.
#pragma once

#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::reducing {

inline constexpr int kChunk = CudaTuning::kChunkRows;

template <class T>
struct SegmentPlan {
  SegmentProblem<T> p;
  FastDivmod tiles;  // The blocks side by side that cover the channels.
  int lane_bits;     // A segment has 2^lane_bits lanes.
  bool* has_total;   // For each chunk.
  Accumulator<T>* chunk_totals;
};

// One thread's totals. `Tile` is one of the segment tiles of tuning.h.
template <class T, class Tile>
class Totals {
 public:
  using A = Accumulator<T>;
  static constexpr int kVectors = Tile::kVectors;
  static constexpr int kLength = Tile::kIsPacked ? kPack<T> : 1;
  static constexpr int N = kVectors * kLength;
  using Items = Pack<T, kLength>;
  // Packs stay in words until they are used. Unpacking 16-bit items would wait for the load.
  using Vector = std::conditional_t<Tile::kIsPacked, uint4, T>;
  struct Row {
    Vector vectors[kVectors];
  };

  __device__ Totals(const SegmentProblem<T>& p, int tile)
      : p_(p), channel_((tile * kVectors * blockDim.x + threadIdx.x) * kLength) {
    const A identity = p.reduction.template identity<A>();
#pragma unroll
    for (A& total : totals_) total = identity;
  }

  // Adds the rows of `span` that belong to one of `lanes` lanes.
  __device__ void add_rows(Span span, int lane, int lanes) {
    constexpr int kRows = Tile::kRowsInFlight;
    for (int first = span.begin + lane; first < span.end; first += kRows * lanes) {
      int rows[kRows];
      Row terms[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        rows[i] = first + i * lanes;
        if (p_.order && rows[i] < span.end) rows[i] = p_.order[rows[i]];
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (first + i * lanes < span.end) terms[i] = load(p_.src, rows[i]);
      }
      p_.reduction.template with_combiner<A>([&](auto combine) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (first + i * lanes >= span.end) break;
#pragma unroll
          for (int j = 0; j < N; ++j) {
            totals_[j] = combine(
                totals_[j], A(bit_cast<Items>(terms[i].vectors[j / kLength]).items[j % kLength]));
          }
        }
      });
    }
  }

  __device__ void add_chunk(const A* chunk_totals, int chunk) {
    add([&](int j) { return chunk_totals[offset(chunk, j / kLength) + j % kLength]; });
  }

  // Leaves the totals of all lanes in lane 0. The whole block must call it.
  __device__ void combine_lanes(int lanes) {
    __shared__ A shared[N][CudaTuning::kThreads];
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    const int lane = threadIdx.y & (lanes - 1);
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      if (lane >= distance && lane < 2 * distance) {
#pragma unroll
        for (int j = 0; j < N; ++j) shared[j][thread] = totals_[j];
      }
      __syncthreads();
      if (lane < distance) add([&](int j) { return shared[j][thread + distance * blockDim.x]; });
    }
  }

  __device__ void write_chunk(A* chunk_totals, int chunk) const {
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (has(j / kLength)) chunk_totals[offset(chunk, j / kLength) + j % kLength] = totals_[j];
    }
  }

  // What the output keeps if its segment is empty.
  __device__ Row load_selves(int segment) const { return p_.x ? load(p_.x, segment) : Row{}; }

  __device__ void write_segment(int segment, int count, Row selves) {
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      if (!has(k)) break;
      auto values = bit_cast<Items>(selves.vectors[k]);
      if (count > 0)
        p_.reduction.template finish<kLength>(totals_ + k * kLength, count, values.items);
      *reinterpret_cast<Vector*>(p_.y + offset(segment, k)) = bit_cast<Vector>(values);
    }
  }

 private:
  __device__ int channel(int vector) const { return channel_ + vector * blockDim.x * kLength; }
  __device__ bool has(int vector) const { return channel(vector) < p_.channels; }

  // A vector beyond the end of the row repeats the last one, so that loads need no test.
  __device__ int offset(int row, int vector) const {
    return row * p_.channels + ::min(channel(vector), p_.channels - kLength);
  }

  __device__ Row load(const T* tensor, int row) const {
    Row values;
#pragma unroll
    for (int k = 0; k < kVectors; ++k) {
      values.vectors[k] = *reinterpret_cast<const Vector*>(tensor + offset(row, k));
    }
    return values;
  }

  template <class Term>
  __device__ void add(const Term& term) {
    A terms[N];
#pragma unroll
    for (int j = 0; j < N; ++j) terms[j] = term(j);
    p_.reduction.template with_combiner<A>([&](auto combine) {
#pragma unroll
      for (int j = 0; j < N; ++j) totals_[j] = combine(totals_[j], terms[j]);
    });
  }

  const SegmentProblem<T>& p_;
  int channel_;
  A totals_[N];
};

// Whether one segment covers the rows. The whole block searches for it together.
template <class T>
__device__ bool is_within_a_segment(const SegmentProblem<T>& p, Span rows) {
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  const int batch = rows.begin / p.rows;
  int first = 0;
  for (int count = p.segments; count > 1;) {
    const int step = divide_up(count, int(blockDim.x * blockDim.y));
    const int start = thread * step < count ? p.start(batch, first + thread * step) : rows.end;
    if (__syncthreads_or(rows.begin < start && start < rows.end)) return false;
    const int skipped = ::max(__syncthreads_count(start <= rows.begin) - 1, 0) * step;
    first += skipped;
    count = ::min(step, count - skipped);
  }
  return p.start(batch, first) <= rows.begin && p.start(batch, first + 1) >= rows.end;
}

// Brings a chunk of narrow rows into the L2 cache, while segments_kernel still waits for indptr.
template <class T>
__device__ void prefetch_chunk(const SegmentProblem<T>& p, int chunk) {
  constexpr int kLine = 128 / sizeof(T);
  if (p.order || p.channels > CudaTuning::kMaxPrefetchedRowBytes / int{sizeof(T)}) return;
  const int length = kChunk * p.channels;
  const int thread = threadIdx.y * blockDim.x + threadIdx.x;
  for (int i = thread * kLine; i < length; i += blockDim.x * blockDim.y * kLine) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(p.src + chunk * length + i));
  }
}

template <class T, class Tile>
__global__ void __launch_bounds__(CudaTuning::kThreads) chunks_kernel(SegmentPlan<T> plan) {
  pdl_wait();  // The next kernel reads its inputs at once, so they must be complete by then.
  pdl_launch_dependents();
  const int chunk = blockIdx.x;
  const Span rows{chunk * kChunk, (chunk + 1) * kChunk};
  prefetch_chunk(plan.p, chunk);
  const bool is_needed = is_within_a_segment(plan.p, rows);
  if (threadIdx.x == 0 && threadIdx.y == 0) plan.has_total[chunk] = is_needed;
  if (!is_needed) return;
  for (int tile = 0; tile < plan.tiles; ++tile) {
    Totals<T, Tile> totals(plan.p, tile);
    totals.add_rows(rows, threadIdx.y, blockDim.y);
    totals.combine_lanes(blockDim.y);
    if (threadIdx.y == 0) totals.write_chunk(plan.chunk_totals, chunk);
    __syncthreads();
  }
}

// The whole block reduces one segment.
template <class T, class Tile>
__device__ void reduce_long_segment(const SegmentPlan<T>& plan, int segment, int tile) {
  const Span span = plan.p.span(segment);
  Totals<T, Tile> totals(plan.p, tile);
  const int first_chunk = divide_up(span.begin, kChunk);
  const int end_chunk = span.end / kChunk;
  // The search for a chunk's segment can miss it if indptr is not sorted.
  bool lacks_total = false;
  if (first_chunk < end_chunk) pdl_wait();
  for (int chunk = first_chunk + threadIdx.y; chunk < end_chunk; chunk += blockDim.y) {
    lacks_total |= !plan.has_total[chunk];
  }
  const bool uses_chunks = !__syncthreads_or(lacks_total) && first_chunk < end_chunk;
  const Span covered =
      uses_chunks ? Span{first_chunk * kChunk, end_chunk * kChunk} : Span{span.end, span.end};
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const Span rest = side == 0 ? Span{span.begin, covered.begin} : Span{covered.end, span.end};
    totals.add_rows(rest, threadIdx.y, blockDim.y);
  }
#pragma unroll 1
  for (int chunk = first_chunk + threadIdx.y; uses_chunks && chunk < end_chunk;
       chunk += blockDim.y) {
    totals.add_chunk(plan.chunk_totals, chunk);
  }
  totals.combine_lanes(blockDim.y);
  if (threadIdx.y == 0) totals.write_segment(segment, span.size(), totals.load_selves(segment));
}

template <class T, class Tile>
__global__ void __launch_bounds__(CudaTuning::kThreads, Tile::kMinBlocksPerSm)
    segments_kernel(SegmentPlan<T> plan) {
  const SegmentProblem<T>& p = plan.p;
  const int lanes = 1 << plan.lane_bits;
  const int longest = ::min(CudaTuning::kMaxRowsPerLane * lanes, 2 * kChunk);
  const int per_block = blockDim.y >> plan.lane_bits;
  int group = blockIdx.x;
  const int tile = plan.tiles.divmod(group);
  const int first = group * per_block;
  const int end = ::min(first + per_block, p.batches * p.segments);

  const int segment = first + (threadIdx.y >> plan.lane_bits);
  const int lane = threadIdx.y & (lanes - 1);
  const bool writes = segment < end && lane == 0;
  Totals<T, Tile> totals(p, tile);
  const auto selves = totals.load_selves(::min(segment, end - 1));
  const Span span = segment < end ? p.span(segment) : Span{};
  const bool is_long = span.size() > longest;
  // With the barrier here, a warp can exit as soon as its own segments are written.
  const bool has_long = __syncthreads_or(is_long);
  totals.add_rows(is_long ? Span{} : span, lane, lanes);
  totals.combine_lanes(lanes);
  if (writes && !is_long) totals.write_segment(segment, span.size(), selves);

  if (has_long) {
    __shared__ int long_segments[CudaTuning::kThreads];
    __shared__ int count;
    if (threadIdx.x == 0 && threadIdx.y == 0) count = 0;
    __syncthreads();
    if (writes && is_long && threadIdx.x == 0) long_segments[atomicAdd(&count, 1)] = segment;
    __syncthreads();
    for (int i = 0; i < count; ++i) reduce_long_segment<T, Tile>(plan, long_segments[i], tile);
  }
  // What follows in the stream waits only for this kernel, which must outlast the one before it.
  if (blockIdx.x == gridDim.x - 1) pdl_wait();
}

template <class T, class Tile>
void launch_segments(const Cuda& ctx, const SegmentProblem<T>& p) {
  const int per_row = divide_up(p.channels, Totals<T, Tile>::N);
  const int tiles = divide_up(per_row, CudaTuning::kMaxThreadsPerRow);
  const int width = divide_up(per_row, tiles);
  int height = CudaTuning::kThreads;  // A power of two, for `combine_lanes`.
  while (width * height > CudaTuning::kThreads) height /= 2;
  const int chunks = p.batches * p.rows / kChunk;

  const auto blocks_with = [&](int lanes) {
    return int64_t{divide_up(p.batches * p.segments, height / lanes)} * tiles;
  };
  const int one_wave = Tile::kMinBlocksPerSm * multiprocessors();

  SegmentPlan<T> plan{p, tiles};
  for (int lanes = 1; lanes < height; lanes *= 2, ++plan.lane_bits) {
    const int most = blocks_with(2 * lanes) <= one_wave ? CudaTuning::kMeanRowsPerLaneInOneWave
                                                        : CudaTuning::kMeanRowsPerLane;
    if (p.rows / p.segments <= most * lanes) break;
  }
  plan.has_total = ctx.scratch<bool>(chunks);
  plan.chunk_totals = ctx.scratch<Accumulator<T>>(int64_t{chunks} * p.channels);

  ctx.launch({chunks, {width, height}, 0, kProgrammaticDependentLaunch}, chunks_kernel<T, Tile>,
             plan);
  ctx.launch({blocks_with(1 << plan.lane_bits), {width, height}, 0, chunks > 0},
             segments_kernel<T, Tile>, plan);
}

template <class T>
void reduce_segments(const Cuda& ctx, const SegmentProblem<T>& p) {
  if constexpr (!std::is_integral_v<T>) {  // Wide rows of integers are too rare to compile for.
    if (is_pack_aligned(p.src, p.channels) && misalignment(p.x) == 0 && misalignment(p.y) == 0) {
      if (p.rows < p.segments) return launch_segments<T, CudaTuning::SparsePackTile>(ctx, p);
      return launch_segments<T, CudaTuning::PackTile>(ctx, p);
    }
  }
  if constexpr (sizeof(T) == 8) {
    launch_segments<T, CudaTuning::Int64Tile>(ctx, p);
  } else if (p.channels > 1) {
    launch_segments<T, CudaTuning::TwoScalarTile>(ctx, p);
  } else {
    launch_segments<T, CudaTuning::ColumnTile>(ctx, p);
  }
}

}  // namespace opgraft::reducing
