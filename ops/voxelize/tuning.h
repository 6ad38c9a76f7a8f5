// The tuning table of voxelize: its thresholds and tile sizes, by architecture.
#pragma once

#include <cstdint>

namespace opgraft::voxel {

// For sm_90. The times are for an H200, and the mean of a real frame of 271,156 points in fp32.
struct Sm90Tuning {
  // The points in a tile, which is also the number of threads in a block. Voxels take 43.1 us
  // with 256, and 44.4 us with 512.
  static constexpr int kTile = 256;

  // Up to this many points in a voxel, each point finds its rank by comparing itself with the
  // others, which is quadratic. A whole block orders the points of a fuller voxel. Pillars take
  // 42.6 us with 64, and 44.8 us with 32.
  static constexpr int kCrowded = 64;

  // The words per thread of the bitmap with which a block does so. A larger bitmap covers a frame
  // in fewer passes, but takes longer to clear and to count. No other size has been timed.
  static constexpr int kBitmapWords = 15;

  // The points that a thread loads before it uses the first, as it writes a voxel.
  static constexpr int kLoadsInFlight = 5;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The output rows in one task. Larger tasks cost less to schedule, and smaller ones balance
  // better across threads.
  static constexpr int64_t kRowGrain = 4096;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::voxel
