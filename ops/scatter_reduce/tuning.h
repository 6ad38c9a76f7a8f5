// The tuning table of scatter_reduce and segment_csr: thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the ops as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstdint>

namespace opgraft::reducing {

// Limits a launch bound to what an SM can hold. Those of sm_75 have room for 1024 threads only.
constexpr int resident_blocks(int wanted) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 750
  return wanted < 4 ? wanted : 4;
#else
  return wanted;
#endif
}

// What one thread of a segment reduction loads.
template <bool IsPacked, int Vectors, int RowsInFlight, int MinBlocksPerSm>
struct SegmentTile {
  static constexpr bool kIsPacked = IsPacked;  // Whether a vector is a pack or a single element.
  static constexpr int kVectors = Vectors;     // In each row.
  static constexpr int kRowsInFlight = RowsInFlight;  // Loaded before the first is used.
  static constexpr int kMinBlocksPerSm = resident_blocks(MinBlocksPerSm);
};

// For sm_90. The figures are an H200's, in fp32, with uniformly random indices.
struct Sm90Tuning {
  static constexpr int kThreads = 256;

  // A scatter of whole rows sorts them by their index if it has more elements than this, in rows of
  // at least so many channels. Sorting takes a fixed time, and atomics one for each element.
  static constexpr int64_t kMaxAtomicElements = 5'000'000;
  static constexpr int kMinSortedChannels = 16;
  // It also does if the output is larger than this, which bounds the accumulators' memory.
  static constexpr int64_t kMaxAtomicCells = 32'000'000;
  // If the output has this many times more elements than the source, only the accumulators that
  // the source reaches are initialised and read.
  static constexpr int kSparseRatioOfRows = 4;
  // The same if each element has an index of its own, which makes those accesses random. 100000
  // into 1000000 take 9.8 us, and 12.4 the sparse way. Into 2000000, the two are about level.
  static constexpr int kSparseRatioOfElements = 16;
  static constexpr int kAtomicItemsPerThread = 2;

  // Sums of rows take lists if the source and the output together have more elements than
  // the fixed cost plus the cost of each row. In us, with lists and with atomics:
  //   100000x16 into 30000: 14.0, 11.1    100000x16 into 100000: 15.0, 17.2
  //   300000x8 into 100000: 20.7, 16.5    100000x8 into 260000: 14.3, 17.6
  //   130000x32 into 40000: 20.2, 24.7    100000x32 into 260000: 34.6, 71.5
  static constexpr int kListFixedCost = 1'500'000;
  static constexpr int kListCostPerRow = 12;
  // Up to here they also beat the sort: 22.1 us against 31.6 for 157000x32 into 50000, and 54.9
  // against 76.1 for 100000x64 into 260000.
  static constexpr int64_t kMaxListedElements = 10'000'000;
  // Narrower rows lose: 21.0 us against 15.9 for 300000x4 into 300000. Wider ones were not timed.
  static constexpr int kMinListedChannels = 8;
  static constexpr int kMaxListedChannels = 64;
  // Longer lists overflow too often: 17.8 us against 15.9 for 100000x32 into 10000.
  static constexpr int kMaxMeanListLength = 4;
  static constexpr int kListSlots = 8;
  // 30000x64 into 260000 takes 44.6 us, and 48.0 with four rows in flight and five blocks.
  static constexpr int kListedRowsInFlight = 2;
  template <class T>
  static constexpr int kMinGatherBlocksPerSm = resident_blocks(sizeof(T) == 4 ? 6 : 5);
  static constexpr int kOverflowItemsInFlight = 8;

  // The sort has 512 threads. This bound allows it 96 registers, and leaves the rest of an SM's to
  // the prefetching kernel. 157000 rows take 15.1 us, and 17.8 with 64 registers, which spill.
  static constexpr int kSortLaunchBound = 640;
  // A step of the search for a segment's first row settles this many bits. The sort and the search
  // of 157000 rows take 19.3, 18.4 and 20.8 us with 1, 2 and 3.
  static constexpr int kSearchBits = 2;
  // During the sort, each SM prefetches a step of the inputs and then pauses, or the sort's own
  // loads would queue behind them. 157000x32 into 50000 takes 31.6 us, 34.1 without the prefetch,
  // and 35.6 without the pauses.
  static constexpr int kMaxPrefetchBytes = 24 << 20;
  static constexpr int kPrefetchStepBytes = 8192;
  static constexpr int kPrefetchStepCycles = 800;

  // The most threads side by side in one row of a segment. The others take further rows or
  // segments.
  static constexpr int kMaxThreadsPerRow = 32;
  // Short segments wait for memory most of the time, so occupancy counts for more than registers.
  using PackTile = SegmentTile</*packed*/ true, /*vectors*/ 1, /*rows*/ 4, /*blocks*/ 4>;
  // For fewer rows than segments. A scatter of 100000x64 into 260000 takes 76 us, and 96 with
  // PackTile. Long segments are slower with it: 33 us against 24 for 300000x32 into 8.
  using SparsePackTile = SegmentTile</*packed*/ true, /*vectors*/ 1, /*rows*/ 2, /*blocks*/ 6>;
  // For rows that are not aligned packs. 300000x3 into 100000 takes 8.2 us, 9.5 with one channel
  // for each thread, and 9.8 with four. For 100000x67 into 30000 these are 23, 41 and 33.
  using TwoScalarTile = SegmentTile</*packed*/ false, /*vectors*/ 2, /*rows*/ 4, /*blocks*/ 6>;
  // For rows of one element. 300000 of them into 100000 take 5.2 us, and 6.2 with the next tile.
  using ColumnTile = SegmentTile</*packed*/ false, /*vectors*/ 1, /*rows*/ 4, /*blocks*/ 8>;
  // 64-bit totals need more registers than the two tiles above allow.
  using Int64Tile = SegmentTile</*packed*/ false, /*vectors*/ 1, /*rows*/ 8, /*blocks*/ 4>;
  // A segment gets enough lanes that, on average, none has more rows than this.
  static constexpr int kMeanRowsPerLane = 6;
  // The same while all blocks still fit on the GPU at once. The max of 200000x4 into 50000 takes
  // 5.8 us instead of 7.9. With a second wave it costs time: 9.0 instead of 7.7 for 300000x3.
  static constexpr int kMeanRowsPerLaneInOneWave = 2;
  // Rows up to this size are prefetched. 100000x8 into 50000 takes 4.9 us instead of 5.6.
  static constexpr int kMaxPrefetchedRowBytes = 32;
  // A segment with more rows for each lane is left to the whole block.
  static constexpr int kMaxRowsPerLane = 32;
  // Chunks of this many rows that lie within one segment are reduced by blocks of their own.
  static constexpr int kChunkRows = 1024;
};

// For x86-64, the only CPU architecture on which the ops have been timed.
struct X86Tuning {
  // Larger tasks cost less to schedule, and smaller ones balance better across threads.
  static constexpr int64_t kElementsPerTask = 32768;
  // The channels reduced in one pass over a segment's rows.
  static constexpr int kChannelsPerPass = 64;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::reducing
