// The tuning table of correlation_lookup: its thresholds and tile sizes, by architecture.
#pragma once

namespace opgraft::correlation {

// For sm_90. An H100 is the only GPU on which the op has been timed.
struct Sm90Tuning {
  // A block takes one level's windows for this many positions. With fewer, a warp would not store
  // whole cache lines of y.
  static constexpr int kBlockPositions = 32;

  // The largest window that a block stages in shared memory. It fills the 48 KiB that every GPU
  // grants. Larger ones take one thread each.
  static constexpr int kMaxStagedSide = 19;

  // The rows that a thread loads before it uses the first. RAFT's windows cover 8 or 10. With 5,
  // its lookups took 0.82 to 0.84 times as long as with one at a time.
  static constexpr int kRowsInFlight = 5;
};

// No other architecture has been measured, so every GPU uses these values.
using CudaTuning = Sm90Tuning;

}  // namespace opgraft::correlation
