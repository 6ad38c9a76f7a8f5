// The tuning table of roi_align: its thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the op as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opgraft::roi {

// For both devices, since the shape rule reserves the same workspace on each.
struct CommonTuning {
  // Contiguous maps are copied to channels-last if they have at most this many pixels per output
  // bin. The copy costs a pass over all maps, and pays if the boxes read about that much anyway.
  static constexpr int kMaxPixelsPerBinToCopy = 32;
};

// For sm_90. An H100 is the only GPU on which the op has been timed.
struct Sm90Tuning {
  // ---- align_channels_last ----

  // The threads that share a bin, with one 16-byte pack each. Eight read a whole cache line.
  static constexpr int kLanesPerBin = 8;

  // The bins of one box that a block takes. More bins reuse more pixels in the L1 cache, but make
  // larger and fewer blocks.
  static constexpr int kMaxBinsPerBlock = 32;

  // The cache lines of channels that a thread covers at once, if the channel count is a multiple of
  // that; otherwise it covers one. The lines share the sample's position and weights, but each
  // needs registers for its sums.
  static constexpr int kWideLines = 2;

  // The occupancy for __launch_bounds__, with one line and with kWideLines. More blocks hide more
  // latency, but leave each thread fewer registers.
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kWideBlocksPerSm = 3;

  // The channels are split across blocks until the grid has about this many blocks per SM.
  // Splitting fills the GPU, but each block repeats the setup of its box.
  static constexpr int64_t kTargetBlocksPerSm = 12;

  // ---- align_generic ----

  // The threads in a block, and the channels per thread. This kernel mostly gets calls with few
  // boxes, which need many threads to hide latency. More channels would share the arithmetic of a
  // sample, but make fewer threads.
  static constexpr int kGenericThreads = 128;
  static constexpr int kGenericChannels = 2;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The boxes in one task. Larger tasks cost less to schedule, and smaller ones balance better
  // across threads.
  static constexpr int64_t kBoxGrain = 4;

  // A list of taps takes no further bin once it is this long. Longer lists need fewer passes over
  // the channels, but take more of the cache.
  static constexpr size_t kMaxListedTaps = 1 << 14;

  // The taps in one partial sum. Summing a large bin in parts reduces the rounding error, at the
  // cost of one more addition per part.
  static constexpr size_t kTapsPerPartialSum = 64;

  // The channels averaged in one pass over the taps, for channels-last and for contiguous maps.
  // More of them mean fewer passes and more independent sums, as long as the sums fit in registers.
  static constexpr int kChannelsPerPass = 64;
  static constexpr int kPlanesPerPass = 8;

  // The same for the two maximum modes, where the channels share a sample's position and weights.
  static constexpr int kMaxPoolChannels = 8;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::roi
