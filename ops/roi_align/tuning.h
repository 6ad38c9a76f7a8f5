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

// For sm_90. The op has been timed only on an H100 and an H200.
struct Sm90Tuning {
  // A GPU uses the workspace only up to this limit. With 6 pixels per bin, the copy took 0.2 to 0.9
  // times as long as align_generic in fp32; with 14 and 24, 1.2 and 2.1 times.
  static constexpr int kMaxPixelsPerBinToCopy = 8;
  static_assert(kMaxPixelsPerBinToCopy <= CommonTuning::kMaxPixelsPerBinToCopy);

  // In outputs per SM. A small call copies nothing, and has a thread for each output: 5 boxes of
  // 64 channels take 2.6 µs instead of 4.8. In a large call, a thread of align_generic takes three
  // channels instead of two, which saved up to 20%, and 40% for RGB images.
  static constexpr int kSmallCall = 1280;
  static constexpr int kLargeCall = 5120;

  // ---- align_channels_last ----

  // The threads that share a bin, with one 16-byte pack each. Eight read a whole cache line.
  static constexpr int kLanesPerBin = 8;

  // The bins of one box that a block takes. More bins reuse more pixels in the L1 cache, but make
  // larger and fewer blocks.
  static constexpr int kMaxBinsPerBlock = 32;

  // The cache lines of channels that a thread covers at once, if the channel count is a multiple of
  // that; otherwise it covers one. The lines share the sample's position and weights, but each
  // needs registers for its sums. Always taking one was 7% slower on average.
  static constexpr int kWideLines = 2;

  // The occupancy for __launch_bounds__, with one line and with kWideLines. More blocks hide more
  // latency, but leave each thread fewer registers.
  static constexpr int kBlocksPerSm = 4;
  static constexpr int kWideBlocksPerSm = 3;

  // The channels are split across blocks until the grid has about this many blocks per SM.
  // Splitting fills the GPU, but each block repeats the setup of its box.
  static constexpr int64_t kTargetBlocksPerSm = 12;

  // The same for an adaptive sampling ratio, where boxes differ in cost. It saved up to 17%.
  static constexpr int64_t kAdaptiveTargetBlocksPerSm = 32;

  // ---- The separable mean, and align_separable ----

  // The rows, or the columns, of a bin. A block with a larger bin takes each sample on its own.
  static constexpr int kMaxListedTaps = 16;

  // The pixels whose loads a thread issues together. With several channels, it has registers for
  // only one row.
  static constexpr int kPatchColumns = 4;
  template <int Channels>
  static constexpr int kSeparablePatchRows = Channels == 1 ? 2 : 1;

  // With a fixed sampling ratio, a smaller call takes align_generic: the lists cost it about 1 µs.
  static constexpr int kMinSeparableOutputsPerSm = 4096;

  // The block size, and the occupancy for __launch_bounds__.
  static constexpr int kSeparableThreads = 128;
  template <int Channels>
  static constexpr int kSeparableBlocksPerSm = Channels <= 2 ? 8 : 7;

  // The bins along each side of a tile. Each has a list in shared memory.
  static constexpr int kMaxSeparableTileSide = 32;

  // A thread takes more bins, which share the block's lists, while each SM keeps this many blocks.
  // With an adaptive sampling ratio, boxes differ in cost, and 6 took up to 1.5 times as long.
  static constexpr int kSeparableTargetBlocksPerSm = 6;
  static constexpr int kAdaptiveSeparableTargetBlocksPerSm = 16;
  static constexpr int kMaxBinsPerThread = 8;

  // ---- align_generic ----

  // The threads in a block. They are independent, so this sets only the number of blocks.
  static constexpr int kGenericThreads = 128;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The CPU uses the workspace only up to this limit. On one core of an EPYC, the copy paid from 3
  // pixels per bin down with 256 channels, and from 9 down with 64.
  static constexpr int kMaxPixelsPerBinToCopy = 4;
  static_assert(kMaxPixelsPerBinToCopy <= CommonTuning::kMaxPixelsPerBinToCopy);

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
