// The tensor-core kernel, from sm_80 on: an implicit GEMM of output rows by output channels, whose
// depth runs over taps and then input channels. A block gathers its rows' neighbours with cp.async
// into a ring of stages in shared memory, with zeros for missing ones, and multiplies with
// mma.sync.
//
// Each output has one writer and a fixed order of sums, so results are the same on every run.
#pragma once

#include <opgraft/mma.cuh>

#include "convolution.h"
#include "grid_stride.cuh"

namespace opgraft::sparse {

// A step covers this many packs of the depth: one 128-byte line of shared memory for each row.
inline constexpr int kStepPacks = 8;
// The rows of one mma.
inline constexpr int kFragmentRows = 16;

// What follows from an entry of the tuning table.
template <class Shape>
struct Tile : Shape {
  static constexpr int kRows = Shape::kRowWarps * Shape::kWarpFragments * kFragmentRows;
  static constexpr int kColumns = Shape::kColumnWarps * Shape::kWarpColumns;
  static constexpr int kThreads =
      Shape::kRowWarps * Shape::kColumnWarps * Shape::kDepthWarps * kWarp;
  static constexpr int kStagePacks = (kRows + kColumns) * kStepPacks;
  // The sums pass through the same memory at the end. The padding avoids bank conflicts.
  static constexpr int kSumsPitch = kColumns + 8;
  static constexpr size_t kSharedBytes =
      std::max(Shape::kStages * kStagePacks * sizeof(uint4), kRows * kSumsPitch * sizeof(float));
};

// The part of the output that a block computes at one time.
struct Region {
  int first_row;
  int rows;
  int first_column;
};

// The place of a pack in a stage. The XOR swizzle keeps ldmatrix free of bank conflicts.
__device__ inline int swizzled(int row, int pack) { return row * kStepPacks + (pack ^ row % 8); }

// cp.async. If the pack does not exist, it writes zeros and reads nothing.
template <bool kThroughL1>
__device__ void copy_async([[maybe_unused]] uint4* to, [[maybe_unused]] const uint4* from,
                           [[maybe_unused]] bool exists) {
#if __CUDA_ARCH__ >= 800
  const auto address = unsigned(__cvta_generic_to_shared(to));
  const int bytes = exists ? kPackBytes : 0;
  if constexpr (kThroughL1) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes));
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes));
  }
#endif
}

__device__ inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int kPendingGroups>
__device__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPendingGroups) : "memory");
#endif
}

// Fills one stage after another. A thread copies the same pack of several rows, and reads those
// rows' neighbours one step before it needs them.
template <class T, class Tile>
class Loader {
 public:
  __device__ Loader(const Convolution<T>& p, FastDivmod row_packs, const Region& region)
      : p_(p), row_packs_(row_packs), region_(region) {
    read_neighbours();
  }

  __device__ void start_next(uint4* stage) {
    const int depth = p_.taps * row_packs_;
    if (position_ - own_pack() < depth) {
      uint4* to = stage + swizzled(own_row(), own_pack());
      const uint4* features = reinterpret_cast<const uint4*>(p_.features) + channel_pack_;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (own_row() + pass * kPassRows >= region_.rows) break;
        const bool exists = p_.is_input_row(sources_[pass]);
        copy_async<Tile::kGathersThroughL1>(
            to + pass * kPassRows * kStepPacks,
            advance_bytes(features, exists ? sources_[pass] : 0, row_packs_ * kPackBytes), exists);
      }
#pragma unroll
      for (int first = 0; first < Tile::kColumns; first += kPassRows) {
        if (Tile::kColumns % kPassRows != 0 && first + own_row() >= Tile::kColumns) break;
        const int channel = region_.first_column + first + own_row();
        const bool exists = channel < p_.out_channels && position_ < depth;
        copy_async<false>(
            to + (Tile::kRows + first) * kStepPacks,
            reinterpret_cast<const uint4*>(p_.weight) + (exists ? channel * depth + position_ : 0),
            exists);
      }
      position_ += kStepPacks;
      read_neighbours();
    }
    commit_copies();
  }

 private:
  static constexpr int kPassRows = Tile::kThreads / kStepPacks;
  static constexpr int kPasses = Tile::kRows / kPassRows;
  static_assert(kPassRows % 8 == 0 && Tile::kRows % kPassRows == 0);

  __device__ static int own_row() { return int(threadIdx.x / kStepPacks); }
  __device__ static int own_pack() { return int(threadIdx.x % kStepPacks); }

  __device__ void read_neighbours() {
    int tap = position_;
    channel_pack_ = row_packs_.divmod(tap);
    const int rows = tap < p_.taps ? region_.rows - own_row() : 0;
    const int32_t* from = &p_.neighbours(tap, region_.first_row + own_row());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = pass * kPassRows < rows ? from[pass * kPassRows] : kNone;
    }
  }

  const Convolution<T>& p_;
  const FastDivmod row_packs_;
  const Region region_;
  int position_ = own_pack();  // In packs, along the depth.
  int channel_pack_ = 0;
  int sources_[kPasses];
};

// A warp's share of the sums. The row warps take fragments in turn, so that they stay balanced
// when a region has fewer rows than a tile. The depth warps share the packs of each step.
template <class T, class Tile>
class Accumulator {
 public:
  __device__ void add_products(const uint4* stage, int rows) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int pack = 2 * (depth_warp() * kSlices + slice);
      uint4 weights[kColumnGroups / 2];
#pragma unroll
      for (int n = 0; n < kColumnGroups / 2; ++n) {
        const int column = first_column() + 16 * n + lane() / 16 * 8 + lane() % 8;
        weights[n] = load_matrices(stage + swizzled(Tile::kRows + column, pack + lane() / 8 % 2));
      }
      uint4 x[Tile::kWarpFragments];
#pragma unroll
      for (int m = 0; m < Tile::kWarpFragments; ++m) {
        if (first_row(m) >= rows) break;
        x[m] = load_matrices(stage + swizzled(first_row(m) + lane() % 16, pack + lane() / 16));
      }
#pragma unroll
      for (int m = 0; m < Tile::kWarpFragments; ++m) {
        if (first_row(m) >= rows) break;
#pragma unroll
        for (int n = 0; n < kColumnGroups / 2; ++n) {
          multiply_add<T, true>(sums_[m][2 * n], x[m], {weights[n].x, weights[n].y});
          multiply_add<T, true>(sums_[m][2 * n + 1], x[m], {weights[n].z, weights[n].w});
        }
      }
    }
  }

  // Leaves the block's sums in shared memory, as [rows, kSumsPitch].
  __device__ void write_sums(float* sums) const {
#pragma unroll
    for (int turn = 0; turn < Tile::kDepthWarps; ++turn) {
      if (turn == depth_warp()) {
#pragma unroll
        for (int i = 0; i < Tile::kWarpFragments * kColumnGroups * 2; ++i) {
          const int lower = i % 2;
          const int n = i / 2 % kColumnGroups;
          const int m = i / 2 / kColumnGroups;
          const int row = first_row(m) + 8 * lower + lane() / 4;
          const int column = first_column() + 8 * n + 2 * (lane() % 4);
          auto& pair = *reinterpret_cast<float2*>(sums + row * Tile::kSumsPitch + column);
          const float2 own{sums_[m][n][2 * lower], sums_[m][n][2 * lower + 1]};
          pair = turn == 0 ? own : float2{pair.x + own.x, pair.y + own.y};
        }
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kColumnGroups = Tile::kWarpColumns / 8;
  static constexpr int kSlices = kStepPacks / 2 / Tile::kDepthWarps;

  __device__ static int lane() { return int(threadIdx.x % kWarp); }
  __device__ int first_column() const { return warp_ % Tile::kColumnWarps * Tile::kWarpColumns; }
  __device__ int first_row(int fragment) const {
    const int row_warp = warp_ / Tile::kColumnWarps % Tile::kRowWarps;
    return (fragment * Tile::kRowWarps + row_warp) * kFragmentRows;
  }
  __device__ int depth_warp() const {
    return warp_ / (Tile::kColumnWarps * Tile::kRowWarps) % Tile::kDepthWarps;
  }

  // The shuffle tells the compiler that all lanes agree, so that branches on it cannot diverge.
  const unsigned warp_ = __shfl_sync(~0U, threadIdx.x / kWarp, 0);
  float sums_[Tile::kWarpFragments][kColumnGroups][4] = {};
};

// The epilogue. Each thread finishes a pack of output channels at a time.
template <class T, class Tile>
__device__ void write_outputs(const Convolution<T>& p, const Region& region, const float* sums,
                              bool has_whole_packs) {
  constexpr int kRowPacks = Tile::kColumns / kPack<T>;
  const int column = int(threadIdx.x) % kRowPacks * kPack<T>;
  const int channel = region.first_column + column;
  if (channel >= p.out_channels) return;
  const auto read = [](const T* from) { return widen<T>(*reinterpret_cast<const uint4*>(from)); };
  const Values<kPack<T>> bias =
      p.bias && has_whole_packs ? read(p.bias + channel) : Values<kPack<T>>{};

  for (int i = int(threadIdx.x) / kRowPacks; i < region.rows; i += Tile::kThreads / kRowPacks) {
    const int row = region.first_row + i;
    const float* own = sums + i * Tile::kSumsPitch + column;
    auto values = bit_cast<Values<kPack<T>>>(*reinterpret_cast<const Pack<float, kPack<T>>*>(own));
    if (has_whole_packs && !isnan(values.total())) {
      const int64_t at = int64_t{row} * p.out_channels + channel;
      values.add(1, bias);
      if (p.residual) values.add(1, read(p.residual + at));
      for (float& value : values.items) value = p.activated(value);
      store_pack(p.y + at, values);
      continue;
    }
    // The tensor cores make a NaN of an infinite weight times a missing neighbour's zeros, and in
    // fp32 of any infinity. So a NaN is computed again without them.
#pragma unroll 1
    for (int k = 0; k < kPack<T> && channel + k < p.out_channels; ++k) {
      p.finish(row, channel + k, isnan(own[k]) ? p.sum(row, channel + k) : own[k]);
    }
  }
}

// Writes the rows from the count on, if they are wanted or have an overflow to show.
template <class T>
__device__ void write_padding(const Convolution<T>& p) {
  if (!p.fills_padding && !p.count.has_overflowed()) return;
  const T background(p.count.background());
  T* const first = p.y + int64_t{p.count.rows()} * p.out_channels;
  for_each_index(int64_t{p.count.capacity - p.count.rows()} * p.out_channels,
                 [&](int64_t index) { first[index] = background; });
}

// Returns the rows of a region: as few as give all blocks the same number of regions.
template <class Tile>
__device__ int balanced_rows(int rows, int column_tiles) {
  const int blocks = ::max(int(gridDim.x) / column_tiles, 1);
  const int waves = divide_up(rows, blocks * Tile::kRows);
  return round_up(divide_up(rows, waves * blocks), kFragmentRows);
}

// The grid is persistent. `has_whole_packs` says that the rows of y, bias and residual are aligned.
template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    implicit_gemm(const Convolution<T> p, FastDivmod row_packs, bool has_whole_packs) {
#if __CUDA_ARCH__ >= 800
  follow_previous_kernel();
  uint4* const ring = dynamic_shared<uint4>();
  const int rows = p.count.rows();
  write_padding(p);
  if (rows == 0) return;
  const int steps = divide_up(p.taps * row_packs, kStepPacks);
  const int column_tiles = divide_up(p.out_channels, Tile::kColumns);
  const int region_rows = balanced_rows<Tile>(rows, column_tiles);
  const int regions = divide_up(rows, region_rows) * column_tiles;

  for (int index = int(blockIdx.x); index < regions; index += int(gridDim.x)) {
    const int first_row = index / column_tiles * region_rows;
    const Region region{first_row, ::min(region_rows, rows - first_row),
                        index % column_tiles * Tile::kColumns};
    Loader<T, Tile> loader(p, row_packs, region);
    for (int stage = 0; stage < Tile::kStages - 1; ++stage) {
      loader.start_next(ring + stage * Tile::kStagePacks);
    }
    Accumulator<T, Tile> accumulator;
    int reading = 0;
    int writing = Tile::kStages - 1;
    for (int step = 0; step < steps; ++step) {
      wait_for_copies<Tile::kStages - 2>();
      __syncthreads();
      loader.start_next(ring + writing * Tile::kStagePacks);
      accumulator.add_products(ring + reading * Tile::kStagePacks, region.rows);
      writing = reading;
      reading = reading + 1 == Tile::kStages ? 0 : reading + 1;
    }
    __syncthreads();
    accumulator.write_sums(dynamic_shared<float>());
    write_outputs<T, Tile>(p, region, dynamic_shared<float>(), has_whole_packs);
    __syncthreads();
  }
#endif
}

}  // namespace opgraft::sparse
