// The tuning table of ms_deform_attn: its thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the op as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstdint>

namespace opgraft::attention {

// For sm_90. An H100 is the only GPU on which the op has been timed.
struct Sm90Tuning {
  // ---- Both kernels ----

  // Adjacent heads are processed together until they cover this many 16-byte packs. Eight fill a
  // cache line, so no part of a fetched line is wasted.
  static constexpr int kPacksPerHeadGroup = 8;

  // The unroll factor of the loop over an item's points. It trades code size for fewer branches.
  static constexpr int kPointUnroll = 4;

  // ---- attend_banded, for many queries ----

  // The threads in its one block per SM. A single large block keeps all of the SM's warps on
  // neighbouring queries, which share pixels in the L1 cache.
  static constexpr int kBandedThreads = 1024;

  // It is chosen if the call has work for this many threads per SM. With less, SMs would be partly
  // idle, and attend_split_points is used.
  static constexpr int64_t kMinBandedThreadsPerSm = kBandedThreads;

  // The height of a band of queries. Taller bands reuse more pixels vertically, until the pixels in
  // use no longer fit in the L1 cache.
  static constexpr int kBandRows = 16;

  // The most points per head, and the most levels, that its table in shared memory holds. A larger
  // table accepts more calls, but past 32 KiB a block's shared memory takes more of the L1 cache.
  static constexpr int kMaxBandedPoints = 128;

  // The points whose four loads a thread issues together. With this many threads, there are few
  // registers for more, and other warps hide the latency.
  static constexpr int kBandedPointsInFlight = 1;

  // ---- attend_split_points, for few queries ----

  // Its __launch_bounds__. More resident threads hide more latency, but leave each thread fewer
  // registers for loads in flight.
  static constexpr int kSplitThreads = 320;
  static constexpr int kSplitBlocksPerSm = 2;

  // An item's points are split over more lanes until the call has this many threads per SM.
  // Splitting shortens each thread's chain of loads, until the threads no longer all run at once.
  static constexpr int64_t kSplitTargetThreadsPerSm = kSplitThreads;

  // The points whose four loads a thread issues together. This kernel is bound by latency, so it
  // spends registers on loads in flight.
  static constexpr int kSplitPointsInFlight = 4;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The multiply-adds in one task. Larger tasks cost less to schedule, and smaller ones balance
  // better across threads.
  static constexpr int kProductsPerTask = 1 << 18;

  // The channels summed in one pass over an item's taps. More of them mean fewer passes, but a head
  // with fewer channels than this falls back to one vector at a time.
  static constexpr int kChannelsPerPass = 32;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::attention
