// The tuning table of sort, topk and unique: thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the ops as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstdint>

namespace opgraft::sorting {

// For sm_90. The values were chosen on an H200.
struct Sm90Tuning {
  // Rows up to this length are sorted in the registers of one block.
  static constexpr int kMaxShortRow = 4096;
  // Shorter rows share a block until it has this many threads.
  static constexpr int kMinBlockSortThreads = 128;

  // A radix pass has one thread for each digit. Nine bits sort indices below 262,144 in two passes,
  // and positive fp32 scores often in three.
  static constexpr int kRadixBits = 9;
  // A tile of 64-bit keys has fewer, to fit into 48 KiB of shared memory.
  static constexpr int kItemsPerThread = 8;
  static constexpr int kWideItemsPerThread = 6;
  // A long row is split among blocks. Smaller parts use more SMs, but each adds a histogram.
  static constexpr int kMinPartLength = 1024;
  // Histograms are also summed in groups of parts, so a block reads at most twice this many.
  static constexpr int kPartsPerGroup = 12;

  // Radix select stores nothing between its passes, so it can afford wider digits.
  static constexpr int kSelectBits = 11;
  // A shorter row is sorted whole.
  static constexpr int kMinSelectLength = 2049;
  // A shorter row stays in one block, since the barriers would take longer than the passes.
  static constexpr int kMinSplitSelectLength = 12288;
  // In a smaller tensor a pass takes about the same time for any length, so a long selection would
  // be sorted no faster than the whole row.
  static constexpr int64_t kMinElementsForLongSelection = 1 << 20;
};

// For x86-64, the only CPU architecture on which the ops have been timed.
struct X86Tuning {
  // Larger tasks cost less to schedule, and smaller ones balance better across threads.
  static constexpr int64_t kElementsPerTask = 8192;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::sorting
