// How a block of the implicit GEMM lays out its work in shared memory.
#pragma once

#include <opgraft/wgmma.cuh>

#include "convolution.h"

namespace opgraft::sparse {

// A step covers this many packs of the depth: one 128-byte line of shared memory for each row.
inline constexpr int kStepPacks = 8;
// The rows of one mma.
inline constexpr int kFragmentRows = 16;

inline constexpr int kLineBytes = kStepPacks * kPackBytes;

// What follows from an entry of the tuning table.
template <class Shape>
struct Tile : Shape {
  // The rows of one fragment in each warp.
  static constexpr int kRowUnit = Shape::kRowWarps * kFragmentRows;
  // A region's rows are a multiple of this. wgmma always multiplies the whole tile, but a smaller
  // region has less to copy.
  static constexpr int kRegionUnit = Shape::kUsesWgmma ? 8 : kRowUnit;
  static constexpr int kColumns = Shape::kColumnWarps * Shape::kWarpColumns;
  static constexpr int kThreads =
      Shape::kRowWarps * Shape::kColumnWarps * Shape::kDepthWarps * kWarp;
  // The lines that all threads together copy at a time.
  static constexpr int kPassRows = kThreads / kStepPacks;
  // A stage has the features' lines, and then the weights'.
  static constexpr int kRows = round_up(kRowUnit * Shape::kMaxFragments, kPassRows);
  static constexpr int kWeightRows = Shape::kUsesWgmma ? kColumns : round_up(kColumns, kPassRows);
  static constexpr int kStageBytes = (kRows + kWeightRows) * kLineBytes;
  // The sums pass through the same memory at the end. The padding avoids bank conflicts.
  static constexpr int kSumsPitch = kColumns + 8;
  static constexpr int kSharedBytes =
      std::max(Shape::kStages * kStageBytes, kRows * kSumsPitch * int{sizeof(float)});

  // This block's rank in its cluster.
  __device__ static int depth_block() { return int(blockIdx.x % Shape::kDepthBlocks); }
};

// The stages, and afterwards the sums.
extern __shared__ __align__(warpgroup::kSwizzleBytes) float tile_memory[];

// The part of the output that a block computes at one time.
struct Region {
  int first_row;
  int rows;
  int first_column;
};

// A pack's offset in a stage. The XOR swizzle keeps ldmatrix free of bank conflicts, and is the one
// that wgmma expects.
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

}  // namespace opgraft::sparse
