// The general tensor-core kernel, from sm_80 on: an implicit GEMM of output rows by output
// channels, whose depth runs over taps and then input channels. A block gathers its rows'
// neighbours with cp.async into a ring of stages in shared memory, with zeros for missing ones, and
// multiplies with mma.sync.
//
// Each output has one writer and a fixed order of sums, so results are the same on every run.
#pragma once

#include <opgraft/mma.cuh>

#include "epilogue.cuh"

namespace opgraft::sparse {

// A step covers this many packs of the depth: one 128-byte line of shared memory for each row.
inline constexpr int kStepPacks = 8;
// The rows of one mma.
inline constexpr int kFragmentRows = 16;

inline constexpr int kLineBytes = kStepPacks * kPackBytes;

// What follows from an entry of the tuning table.
template <class Shape>
struct Tile : Shape {
  // A region's rows are a multiple of this.
  static constexpr int kRowUnit = Shape::kRowWarps * kFragmentRows;
  static constexpr int kColumns = Shape::kColumnWarps * Shape::kWarpColumns;
  static constexpr int kThreads =
      Shape::kRowWarps * Shape::kColumnWarps * Shape::kDepthWarps * kWarp;
  // The lines that all threads together copy at a time.
  static constexpr int kPassRows = kThreads / kStepPacks;
  // A stage has the features' lines, and then the weights'.
  static constexpr int kRows = round_up(kRowUnit * Shape::kMaxFragments, kPassRows);
  static constexpr int kStageBytes = (kRows + round_up(kColumns, kPassRows)) * kLineBytes;
  // The sums pass through the same memory at the end. The padding avoids bank conflicts.
  static constexpr int kSumsPitch = kColumns + 8;
  static constexpr int kSharedBytes =
      std::max(Shape::kStages * kStageBytes, kRows * kSumsPitch * int{sizeof(float)});
};

// The part of the output that a block computes at one time.
struct Region {
  int first_row;
  int rows;
  int first_column;
};

// A pack's offset in a stage. The XOR swizzle keeps ldmatrix free of bank conflicts.
__device__ inline unsigned swizzled(int line, int pack) {
  return line * kLineBytes + (pack ^ line % 8) * kPackBytes;
}

// Keeps a value in its register. Otherwise the compiler computes it anew in every step, and the
// loop's time goes into address arithmetic.
template <class Int>
__device__ Int pinned(Int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// cp.async. If the pack does not exist, it writes zeros and does not use `from`.
__device__ inline void copy_async([[maybe_unused]] unsigned to, [[maybe_unused]] const void* from,
                                  [[maybe_unused]] bool exists) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? kPackBytes : 0));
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

// Fills one stage after another. A thread copies the same pack of several lines, and reads their
// neighbours one step before it needs them. It has no branches: lines past the region's last row
// or the last channel repeat that one, and their sums are dropped.
template <class T, class Tile, int kFragments>
class Loader {
 public:
  __device__ Loader(const Convolution<T>& p, FastDivmod row_packs, const Region& region)
      : p_(p), row_packs_(row_packs) {
    for (int pass = 0; pass < kPasses; ++pass) {
      rows_[pass] = pinned(region.first_row + ::min(line_of(pass), region.rows - 1));
    }
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      const int channel = ::min(region.first_column + line_of(pass), p.out_channels - 1);
      filters_[pass] = pinned(channel * p.taps * row_packs);
    }
    next_ = read_step(int(threadIdx.x % kStepPacks));
  }

  // Moves on to the next step, and reads the neighbours of the one after it. Loads return in order,
  // so these must not get behind the step's copies. A barrier in between keeps the compiler from
  // putting them there.
  __device__ void look_ahead() {
    step_ = next_;
    next_ = read_step(step_.position + kStepPacks);
  }

  __device__ void start_copies(unsigned stage) const {
    constexpr int kPassBytes = Tile::kPassRows * kLineBytes;
    const unsigned to = stage + offset_;
    const unsigned limit = step_.has_tap ? p_.input_rows : 0;
    const uint4* features =
        advance(reinterpret_cast<const uint4*>(p_.features), step_.channel_pack);
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async(to + pass * kPassBytes,
                 advance_bytes(features, step_.sources[pass], row_packs_ * kPackBytes),
                 unsigned(step_.sources[pass]) < limit);
    }
    const uint4* weights = advance(reinterpret_cast<const uint4*>(p_.weight), step_.position);
    for (int pass = 0; pass < kWeightPasses; ++pass) {
      copy_async(to + Tile::kRows * kLineBytes + pass * kPassBytes,
                 advance(weights, filters_[pass]), step_.has_tap);
    }
    commit_copies();
  }

 private:
  static constexpr int kPasses = divide_up(kFragments * Tile::kRowUnit, Tile::kPassRows);
  static constexpr int kWeightPasses = divide_up(Tile::kColumns, Tile::kPassRows);
  static_assert(Tile::kPassRows % 8 == 0, "all passes must have the same swizzle");

  __device__ static int line_of(int pass) {
    return pass * Tile::kPassRows + int(threadIdx.x / kStepPacks);
  }

  // What this thread copies in one step.
  struct Step {
    int position;  // In packs, along the depth.
    int channel_pack;
    bool has_tap;
    int sources[kPasses];
  };

  __device__ Step read_step(int position) const {
    int tap = position;
    const int channel_pack = row_packs_.divmod(tap);
    Step step{position, channel_pack, tap < p_.taps, {}};
    const int32_t* from = advance_bytes(p_.neighbours.data, ::min(tap, p_.taps - 1),
                                        p_.neighbours.capacity * int{sizeof(int32_t)});
    for (int pass = 0; pass < kPasses; ++pass) step.sources[pass] = *advance(from, rows_[pass]);
    return step;
  }

  const Convolution<T>& p_;
  const FastDivmod row_packs_;
  const unsigned offset_ = pinned(swizzled(line_of(0), int(threadIdx.x % kStepPacks)));
  int rows_[kPasses];
  int filters_[kWeightPasses];  // In packs, from the start of the weights.
  Step step_{};
  Step next_;
};

// A warp's share of the sums. The depth warps share the packs of each step.
template <class T, class Tile, int kFragments>
class Accumulator {
 public:
  __device__ void add_products(unsigned stage) {
    const auto load = [](unsigned address) {
      return load_matrices(static_cast<const uint4*>(__cvta_shared_to_generic(address)));
    };
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const unsigned flip = slice * 2 * kPackBytes;
      uint4 weights[kColumnGroups / 2];
#pragma unroll
      for (int n = 0; n < kColumnGroups / 2; ++n) {
        weights[n] = load(stage + (weights_offset_ ^ flip) + n * kFragmentRows * kLineBytes);
      }
#pragma unroll
      for (int m = 0; m < kFragments; ++m) {
        const uint4 x = load(stage + (features_offset_ ^ flip) + m * kFragmentRows * kLineBytes);
#pragma unroll
        for (int n = 0; n < kColumnGroups / 2; ++n) {
          multiply_add<T, true>(sums_[m][2 * n], x, {weights[n].x, weights[n].y});
          multiply_add<T, true>(sums_[m][2 * n + 1], x, {weights[n].z, weights[n].w});
        }
      }
    }
  }

  // Leaves the block's sums in shared memory, as [rows, kSumsPitch].
  __device__ void write_sums(float* sums) const {
    float* own =
        sums + (first_row() + lane() / 4) * Tile::kSumsPitch + first_column() + lane() % 4 * 2;
#pragma unroll
    for (int turn = 0; turn < Tile::kDepthWarps; ++turn) {
      if (turn == depth_warp()) {
#pragma unroll
        for (int row = 0; row < 2 * kFragments; ++row) {
#pragma unroll
          for (int n = 0; n < kColumnGroups; ++n) {
            auto& pair = *reinterpret_cast<float2*>(own + 8 * (row * Tile::kSumsPitch + n));
            const float* two = sums_[row / 2][n] + row % 2 * 2;
            pair = turn == 0 ? float2{two[0], two[1]} : float2{pair.x + two[0], pair.y + two[1]};
          }
        }
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kColumnGroups = Tile::kWarpColumns / 8;
  static constexpr int kSlices = kStepPacks / 2 / Tile::kDepthWarps;

  __device__ static int lane() { return int(threadIdx.x % kWarp); }
  __device__ static int warp() { return int(threadIdx.x / kWarp); }
  __device__ static int first_column() { return warp() % Tile::kColumnWarps * Tile::kWarpColumns; }
  __device__ static int first_row() {
    return warp() / Tile::kColumnWarps % Tile::kRowWarps * kFragments * kFragmentRows;
  }
  __device__ static int depth_warp() {
    return warp() / (Tile::kColumnWarps * Tile::kRowWarps) % Tile::kDepthWarps;
  }
  __device__ static int first_pack() { return 2 * kSlices * depth_warp(); }

  // The rows that this lane gives ldmatrix, for the first fragment and slice.
  const unsigned features_offset_ =
      pinned(swizzled(first_row() + lane() % 16, first_pack() + lane() / 16));
  const unsigned weights_offset_ = pinned(swizzled(
      Tile::kRows + first_column() + lane() / 16 * 8 + lane() % 8, first_pack() + lane() / 8 % 2));
  float sums_[kFragments][kColumnGroups][4] = {};
};

// Computes a region's sums, and leaves them in shared memory. Each warp takes at least `kFragments`
// fragments, and more if the region needs them.
template <class T, class Tile, int kFragments>
__device__ void multiply(const Convolution<T>& p, FastDivmod row_packs, const Region& region) {
  if constexpr (kFragments < Tile::kMaxFragments) {
    if (region.rows > kFragments * Tile::kRowUnit) {
      return multiply<T, Tile, kFragments + 1>(p, row_packs, region);
    }
  }
  const unsigned first = pinned(unsigned(__cvta_generic_to_shared(dynamic_shared<uint4>())));
  const unsigned last = first + (Tile::kStages - 1) * Tile::kStageBytes;
  Loader<T, Tile, kFragments> loader(p, row_packs, region);
#pragma unroll 1
  for (unsigned stage = first; stage != last; stage += Tile::kStageBytes) {
    loader.look_ahead();
    loader.start_copies(stage);
  }

  Accumulator<T, Tile, kFragments> accumulator;
  unsigned reading = first;
  unsigned writing = last;
#pragma unroll 1
  for (int steps = divide_up(p.taps * row_packs, kStepPacks); steps > 0; --steps) {
    loader.look_ahead();
    wait_for_copies<Tile::kStages - 2>();
    __syncthreads();
    if constexpr (Tile::kStages == 2) loader.start_copies(writing);
    accumulator.add_products(reading);
    // With stages to spare, the tensor cores start first, and run while the copies are issued.
    if constexpr (Tile::kStages > 2) loader.start_copies(writing);
    writing = reading;
    reading = reading == last ? first : reading + Tile::kStageBytes;
  }
  wait_for_copies<0>();
  __syncthreads();
  accumulator.write_sums(dynamic_shared<float>());
}

// The epilogue. Each thread finishes a pack of output channels at a time.
template <class T, class Tile>
__device__ void write_outputs(const Convolution<T>& p, const Region& region, const float* sums,
                              bool has_whole_packs) {
  constexpr int kRowPacks = Tile::kColumns / kPack<T>;
  const int column = int(threadIdx.x) % kRowPacks * kPack<T>;
  const int channel = region.first_column + column;
  if (channel >= p.out_channels) return;
  for (int i = int(threadIdx.x) / kRowPacks; i < region.rows; i += Tile::kThreads / kRowPacks) {
    const auto* own =
        reinterpret_cast<const Pack<float, kPack<T>>*>(sums + i * Tile::kSumsPitch + column);
    finish_channels(p, region.first_row + i, channel, bit_cast<Values<kPack<T>>>(*own),
                    has_whole_packs);
  }
}

// Returns the rows of a region: as few as give all blocks the same number of regions.
template <class Tile>
__device__ int balanced_rows(int rows, int column_tiles) {
  const int blocks = ::max(int(gridDim.x) / column_tiles, 1);
  const int waves = divide_up(rows, blocks * Tile::kMaxFragments * Tile::kRowUnit);
  return round_up(divide_up(rows, waves * blocks), Tile::kRowUnit);
}

// The grid is persistent.
template <class T, class Tile>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kBlocksPerSm)
    implicit_gemm(const Convolution<T> p, FastDivmod row_packs, bool has_whole_packs) {
#if __CUDA_ARCH__ >= 800
  follow_previous_kernel();
  const int rows = p.count.rows();
  write_padding(p);
  if (rows == 0) return;
  const int column_tiles = divide_up(p.out_channels, Tile::kColumns);
  const int region_rows = balanced_rows<Tile>(rows, column_tiles);
  const int regions = divide_up(rows, region_rows) * column_tiles;

  for (int index = int(blockIdx.x); index < regions; index += int(gridDim.x)) {
    const int first_row = index / column_tiles * region_rows;
    const Region region{first_row, ::min(region_rows, rows - first_row),
                        index % column_tiles * Tile::kColumns};
    // fp32 has the longest code, and gets only one loop.
    multiply<T, Tile, sizeof(T) == 2 ? Tile::kMinFragments : Tile::kMaxFragments>(p, row_packs,
                                                                                  region);
    write_outputs<T, Tile>(p, region, dynamic_shared<float>(), has_whole_packs);
    __syncthreads();
  }
#endif
}

}  // namespace opgraft::sparse
