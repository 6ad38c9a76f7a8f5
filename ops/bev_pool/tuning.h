// The tuning table of bev_pool: its thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the op as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstdint>

namespace opgraft::bev {

// For sm_90. An H100 is the only GPU on which the op has been timed.
struct Sm90Tuning {
  // The grid has one block per SM. More threads keep more loads in flight, but leave each thread
  // fewer registers.
  static constexpr int kBlockThreads = 768;

  // The points in a chunk, which is also the number of lanes in a group. Eight lanes with 16 bytes
  // each read one cache line of a row of features. Longer chunks would be mostly padding, since
  // most cells have only a few points.
  static constexpr int kChunkPoints = 8;

  // For dividing the work among blocks: the fixed cost of an interval, counted in points. Too low a
  // value overloads the blocks that get many small cells, and too high a value those that get a few
  // large ones.
  static constexpr int64_t kIntervalCost = 8;

  // The threads that search for each end of a block's range. More of them need fewer rounds of
  // dependent loads, but load more in each round.
  static constexpr int kSearchThreads = 256;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The work in one task: elements to set to zero, and intervals to sum. Larger tasks cost less to
  // schedule, and smaller ones balance better across threads.
  static constexpr int64_t kClearGrain = 1 << 17;
  static constexpr int64_t kIntervalGrain = 256;

  // The channels summed in one pass over a cell's points. More of them mean fewer passes, as long
  // as the sums fit in registers.
  static constexpr int kChannelsPerPass = 64;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::bev
