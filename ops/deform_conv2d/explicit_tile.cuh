// How a block of the explicit GEMM divides its work, and how its operands reach shared memory.
#pragma once

#include <opgraft/copy_async.cuh>

namespace opgraft::deform {

// One step of the GEMM covers a line of this many packs, from each filter and each column.
inline constexpr int kLinePacks = 8;

// The warps form a grid over the output channels and the output pixels. Shared memory is a ring of
// stages, each of which holds one step's lines: first the filters', and then the columns'.
template <int Outputs, int Pixels, int WarpRows, int WarpColumns, int Stages>
struct ExplicitTile {
  static constexpr int kOutputs = Outputs;
  static constexpr int kPixels = Pixels;
  static constexpr int kWarps = WarpRows * WarpColumns;
  static constexpr int kWarpRows = WarpRows;
  static constexpr int kOutputsPerWarp = Outputs / WarpRows;
  static constexpr int kPixelsPerWarp = Pixels / WarpColumns;
  static constexpr int kStages = Stages;
  static constexpr int kStagePacks = (Outputs + Pixels) * kLinePacks;
};

// Packs are XOR-swizzled, so that the copies and ldmatrix are free of bank conflicts.
__device__ inline int swizzled(int line, int pack) { return line * kLinePacks + (pack ^ line % 8); }

// Copies a block's `Lines` rows of one operand to shared memory. If the operand has fewer rows
// left, its last row fills the remaining lines, whose sums are never stored.
template <int Lines, int Warps>
class LineCopier {
 public:
  // `pitch` and `depth` count packs.
  __device__ LineCopier(const uint4* first_row, int rows, int pitch, int depth)
      : from_(first_row), depth_(depth) {
    for (int pass = 0; pass < kPasses; ++pass) {
      starts_[pass] = ::min(pass * kPassLines + own_line(), rows - 1) * pitch;
    }
  }

  // Starts copying the lines of a step. Past the depth they hold zeros.
  __device__ void start(int step, uint4* lines) const {
    const int own_pack = threadIdx.x % kLinePacks;
    const auto to = unsigned(__cvta_generic_to_shared(lines + swizzled(own_line(), own_pack)));
    const int position = step * kLinePacks + own_pack;
    const uint4* from = advance(from_, ::min(position, depth_ - 1));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_async(to + pass * kPassLines * kLinePacks * sizeof(uint4), advance(from, starts_[pass]),
                 position < depth_);
    }
  }

 private:
  static constexpr int kPassLines = Warps * kWarp / kLinePacks;
  static constexpr int kPasses = Lines / kPassLines;
  static_assert(Lines % kPassLines == 0 && kPassLines % 8 == 0, "all passes have one swizzle");

  __device__ static int own_line() { return threadIdx.x / kLinePacks; }

  const uint4* from_;
  int depth_;
  int starts_[kPasses];
};

}  // namespace opgraft::deform
