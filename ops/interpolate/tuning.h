// The tuning table of interpolate: its thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the op as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opgraft::resize {

// For sm_90. The op has been timed only on an H100 and an H200.
struct Sm90Tuning {
  // A grid of one wave lets the next kernel start early, which saves about 0.25 µs. Just above that
  // size, it cost pointwise_kernel 1 µs (H200).
  static constexpr int kMaxEarlyThreadsPerSm = 2048;

  // ---- doubling_kernel and huge_window_kernel ----

  // The threads in a block. They are independent, so this sets only the number of blocks.
  static constexpr int kDoublingThreads = 256;

  // One block reads a whole window, so it is as large as a block can be. Unrolling its inner loop
  // trades code size for loads in flight.
  static constexpr int kHugeThreads = 1024;
  static constexpr int kHugeUnroll = 8;

  // ---- nearest_kernel. The figures are an H100's ----

  static constexpr int kNearestThreads = 256;

  // It takes calls that enlarge, within these numbers of output elements for each SM. Over 41 drawn
  // cases whose rows are not whole packs, it took 0.87 times as long as the other kernels, as a
  // geometric mean. With larger outputs it is level with tiled_kernel. The limit is lower for
  // aligned rows, which tiled_kernel need not collect in shared memory.
  static constexpr int kMinNearestOutputsPerSm = 640;
  static constexpr int kMaxNearestOutputsPerSm = 60'000;
  static constexpr int kMaxNearestOutputsPerSmInAlignedRows = 6000;

  // With fewer bands, the last one's missing rows would leave too many threads idle.
  static constexpr int kMinBands = 2;

  // From these numbers of packs for each SM on, a thread takes two bands, and four. More bands
  // share the arithmetic of the columns, but a small call is bound by a thread's latency.
  static constexpr int kMinPacksPerSmForTwoBands = 500;
  static constexpr int kMinPacksPerSmForFourBands = 3500;

  // ---- pointwise_kernel ----

  // A ratio below is the geometric mean, over drawn cases of the sweep, of a variant's time over
  // that of the fastest variant.

  static constexpr int kPointwiseThreads = 128;

  // It takes a call whose outputs times taps are at most `loads_per_sm` for each SM, plus
  // `loads_per_input` for each element of x. Larger calls take a sliding window. Over 547 cases,
  // this limit gave 1.04, and sliding windows alone 1.31. With packs, over 70: 1.02 and 1.14.
  struct PointwiseLimit {
    int loads_per_sm;
    int loads_per_input;
  };
  static constexpr PointwiseLimit kPointwiseLimit{20'000, 2};
  static constexpr PointwiseLimit kPackedPointwiseLimit{64'000, 16};

  // For that limit, nearest counts as this many taps if a sliding window would store packs.
  static constexpr int kPackedNearestTaps = 2;
  // If each pixel is whole packs, every mode counts as at least this many. Nearest of 4x768x20x31
  // to 90x139 in fp32 then slides, and takes 43.8 µs instead of 47.9 (H200).
  static constexpr int kMinTapsOfPackedPixels = 4;

  // The planes of one thread. For bilinear with 0.15 to 0.4 million outputs, one, two and four gave
  // 1.23, 1.06 and 1.12; for nearest, 1.46, 1.24 and 1.08.
  static constexpr int kPointwisePlanes = 2;
  static constexpr int kPointwisePlanesWithFewTaps = 4;

  // With up to two taps, a call of the first size takes those four planes and two adjacent outputs
  // in each, and one of the second size takes four. With 1.6 to 4 million outputs, nearest
  // gave 1.28 for one and 1.13 for four; with 0.15 to 0.4 million, 1.03 for two and 1.09 for four.
  static constexpr int kMinWideOutputsPerSmWithFewTaps = 1024;
  static constexpr int kMinWidestOutputsPerSm = 8192;

  // From this size on, bilinear takes two adjacent outputs: 1.14 instead of 1.20 just above it, but
  // 1.17 instead of 1.04 with 0.1 million outputs.
  static constexpr int kMinWideBilinearOutputsPerSm = 3072;

  // ---- pointwise_plane_kernel. The figures are an H200's ----

  // With up to four taps, it takes a single plane from this size on. Channels-last, nearest of
  // 1x17x64x64 to 127 takes 1.97 µs instead of 2.55, and bilinear of 1x3x1080x1920 to 384x640 takes
  // 4.05 instead of 6.18. Trilinear is fastest with one output for each thread, at any size.
  static constexpr int kMinOutputsPerSmInOnePlane = 768;
  static constexpr int kOutputsPerThreadInOnePlane = 4;

  // ---- small_windows_kernel ----

  // The block size, and the occupancy for __launch_bounds__. Without the latter, the compiler saves
  // registers by waiting for some loads before it issues the others. With 128 threads, the GPU
  // cannot start blocks as fast as they finish: 1x3x1080x1920 to 720x1280 takes 27 µs instead
  // of 17.
  static constexpr int kSmallWindowThreads = 256;
  static constexpr int kSmallWindowBlocksPerSm = 3;

  // ---- pooling_kernel ----

  // With more windows, or packs of windows, reduce_kernel is as fast or faster: 64x109x256 to 64x64
  // takes 8.4 µs there and 5.2 here, but 8x256x56x56 to 13x13 takes 13.8 and 14.5.
  static constexpr int kMaxPooledWindowsPerSm = 2048;

  // Teams grow until the GPU has this many threads. 256 was 4% slower on average, and 2048 1%.
  static constexpr int kPoolingThreadsPerSm = 1024;
  static constexpr int kMinPoolingThreads = 128;

  // The blocks of a team. Without clusters, the mean of 16x2x129x129 takes 7.6 µs instead of 5.6.
  // Clusters of 16 were no faster than these of 8.
  static constexpr int kMaxClusterLog2 = 3;

  // The packs of one pixel's channels that lie side by side in a block. 32 was 3% slower.
  static constexpr int kMaxPoolingLanes = 8;

  // Windows at least this wide are read in packs. Never doing so was 12% slower, and from 2 on 2%.
  static constexpr int kMinPackedWindowWidth = 4;

  // The same for a few interleaved channels, which cost two more barriers.
  static constexpr int kMinInterleavedWindowWidth = 16;

  // The loads that a thread issues together. More of them hide more latency, but take registers.
  static constexpr int kPoolingElementsInFlight = 8;
  static constexpr int kPoolingPacksInFlight = 4;

  // ---- run_mean_kernel. The figures are an H200's, for means of whole planes ----

  // It takes runs of at least this many packs. 8x256x56x56 in fp16, with 392, takes 4.9 µs instead
  // of pooling_kernel's 7.2, but 8x512x28x28, with 98, takes 4.7 at best instead of 4.2. A block
  // has at least a warp for each channel, and the second limit gives each thread four packs.
  static constexpr int kMinRunPacks = 384;
  static constexpr int kMinRunPacksPerChannel = 128;

  // With four, 1x3x1080x1920 in fp16, channels-last, takes 19.4 µs instead of 15.2.
  static constexpr int kRunPacksInFlight = 8;

  // While SMs are idle, a run that needs more threads than this is split over a cluster. For
  // 1x3x64x64 in fp32, one block of 128 threads takes 1.17 µs, and two of 64 take 1.36.
  static constexpr int kUsualRunThreads = 256;

  // The largest block if the grid occupies more than half of the SMs. Two of these fit on an SM.
  // 32x3x224x224 in bf16, channels-last, takes 5.5 µs with 480 threads, and 7.3 with 960.
  static constexpr int kMaxRunThreadsOnBusyGpu = 512;

  // ---- The choice of tiled_kernel ----

  // A tile is worth copying only if most of it is read. So x must have fewer rows per output row
  // than the vertical taps plus this slack, and at most this many columns per output column.
  static constexpr double kTiledRowSlack = 0.5;
  static constexpr int kMaxTiledColumnsPerOutput = 4;

  // When each thread of tiled_kernel owns a pack of outputs, neighbouring threads read shared
  // memory a pack apart, with bank conflicts. These get worse as the width shrinks, and when rows
  // are so short that a warp spans several planes, which four taps cannot afford.
  static constexpr double kMaxPackedStep = 1.5;
  static constexpr int kMinPacksPerCubicRow = 16;

  // ---- tiled_kernel ----

  // The largest block, and the narrowest tile worth making. Wider tiles have less halo.
  static constexpr int kMaxTiledThreads = 256;
  static constexpr int kMinTilePixels = 4;

  // The columns of a thread that does not own a pack. Each keeps its taps in registers. With a
  // power of two, the common widths 2^n + 1 would leave one warp nearly idle.
  static constexpr int kUnpackedColumns = 6;
  static constexpr int kUnpackedCubicColumns = 3;

  // Narrow planes are put side by side in a tile until they occupy about this many threads. The
  // second value is for threads with kUnpackedColumns. Larger blocks amortise their setup, but
  // fewer of them fit on an SM.
  static constexpr int kUsualTiledThreads = 128;
  static constexpr int kUsualTiledThreadsUnpacked = 96;

  // A block loads, computes and stores one after another, so an SM needs about 8 blocks to overlap
  // these phases. Only a tile of the minimum height may exceed the usual size, and it stays within
  // the 48 KiB that every GPU gives a block.
  static constexpr size_t kUsualTileBytes = size_t{24} * 1024;
  static constexpr size_t kMaxTileBytes = size_t{46} * 1024;

  // Taller tiles reuse more input rows, but the grid should keep this many blocks per SM. The
  // maximum also applies to direct_kernel, since it sizes the table of row taps.
  static constexpr int kMinTileRows = 4;
  static constexpr int kMaxRowsPerBlock = 32;
  static constexpr int kTiledBlocksPerSm = 3;

  // A grid of up to this many blocks per SM lets the next kernel start early. Beside a larger one,
  // that kernel's blocks spread unevenly over the SMs: 1x48x50x86 to 400x688 took 21% longer.
  static constexpr int kSmallTiledGridBlocksPerSm = 4;

  // A tile is copied with a whole block or a warp for each row. If rows have less than a pack for
  // each lane and there are this many per warp, teams of 2^3 lanes take them instead. Smaller teams
  // leave fewer lanes idle, but make shorter contiguous accesses.
  static constexpr int kManyCopyRowsPerWarp = 2;
  static constexpr int kSmallCopyTeamLog2 = 3;

  // ---- direct_kernel ----

  // The threads in a block. Each owns a pack of one column.
  static constexpr int kDirectThreads = 128;

  // The most output rows in a block: per vertical tap when enlarging, and in total otherwise. More
  // rows reuse more input rows, but the grid should keep this many blocks per SM to hide latency.
  static constexpr int kDirectRowsPerTap = 4;
  static constexpr int kDirectRowsWhenShrinking = 4;
  static constexpr int kDirectBlocksPerSm = 8;

  // ---- reduce_kernel ----

  // The largest block, and the usual one if windows do not overlap. Overlapping windows take the
  // widest tile instead, because each tile reads its halo again.
  static constexpr int kMaxReduceThreads = 256;
  static constexpr int kUsualReduceThreads = 128;

  // The occupancy for __launch_bounds__, which caps the registers just above what each variant
  // needs. Without a cap, the compiler takes far more. "Cubic" has four open rows. The last value
  // applies only from sm_80 on, since Turing has no room for 5 such blocks.
  static constexpr int kReduceBlocksPerSm = 4;
  static constexpr int kReduceBlocksPerSmCubicPacked = 2;
  static constexpr int kReduceBlocksPerSmCubicUnpacked = 3;
  static constexpr int kReduceBlocksPerSmOneRowUnpacked = 5;

  // The input columns of a tile, the size of its list of steps, and the output rows of one round.
  // Together they stay within the 48 KiB of shared memory that every GPU gives a block. More rows
  // reuse each horizontal weight more often.
  static constexpr int kMaxReduceColumns = 1024;
  static constexpr int kMaxScheduleBytes = 12 * 1024;
  static constexpr int kReducedRows = 8;

  // The columns of a thread that does not own a pack. Each takes registers for every open row.
  static constexpr int kReduceColumnsUnpacked = 4;

  // The rows that a thread loads together. With packs and four open rows, the sums take so many
  // registers that few threads fit on an SM, so each needs more loads in flight.
  static constexpr int kReduceLoadsInFlight = 4;
  static constexpr int kReduceLoadsInFlightCubicPacked = 8;

  // The unroll factor of the horizontal pass. It trades code size for loads in flight.
  static constexpr int kReduceUnroll = 4;

  // With fewer output pixels than this, a tile would be mostly halo.
  static constexpr int kMinReducePixels = 4;

  // Channels-last tensors are split into tiles of this many channels at most, in multiples of a
  // 16-bit pack. More channels make longer contiguous reads, but leave room for fewer pixels.
  static constexpr int kTileChannelMultiple = 8;
  static constexpr int kMaxTileChannels = 64;

  // A small call gets narrower tiles, down to this many columns, so that every SM has a few.
  static constexpr int kReduceTilesPerSm = 3;
  static constexpr int kMinReduceColumns = 256;

  // For the search for a tile's height: the tallest that is tried, and the time of a round's
  // horizontal pass, which is about that of the vertical pass over two output rows.
  static constexpr int kMaxReduceRows = 64;
  static constexpr int kHorizontalPassCost = 2;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The work in one task. Larger tasks cost less to schedule, and smaller ones balance better
  // across threads.
  static constexpr int64_t kElementsPerTask = 1 << 17;

  // A task starts with no resized rows cached, so it needs enough output rows to amortise that.
  static constexpr int64_t kMinTaskRowsEnlarging = 32;
  static constexpr int64_t kMinTaskRows = 4;

  // When enlarging, filters with up to this many vertical taps keep their input rows already
  // resized. Four covers cubic.
  static constexpr int kCachedRows = 4;

  // The rows, and the vectors within a row, in one partial sum. Shorter parts reduce the rounding
  // error of a huge window, but cost more additions.
  static constexpr int kTermsPerBlend = 64;
  static constexpr int kDotProductVectors = 32;

  // The independent sums when rows are blended. More of them hide the latency of a multiply-add,
  // but take registers.
  static constexpr int kBlendVectors = 4;

  // The mean of a plane with up to this many elements is computed as that of one long row. That
  // vectorises better than many short rows, but needs a weight for each element.
  static constexpr int kMaxFlattenedPlane = 1 << 13;

  // The distance of software prefetching. Too near, and a line arrives late; too far, and it may be
  // evicted before it is used.
  static constexpr uintptr_t kPrefetchBytes = 4096;

  // Rows of one channel with more taps than this use vectorised dot products. Shorter windows would
  // leave most lanes empty.
  static constexpr int kMaxScalarTaps = 4;

  // Building the shuffle tables is a pass over a row, which pays off only over this many rows.
  static constexpr int kMinShuffleRows = 8;

  // Shuffles must use at least the channel count plus the first value in lanes, and the second
  // value for every three taps. With fewer lanes in use, RowResizer's other loops are faster.
  static constexpr int kMinShuffleLanesOverChannels = 2;
  static constexpr int kMinShuffleLanesPerThreeTaps = 2;

  // Shuffles also need a vector with more than this many lanes per channel. Otherwise the loop that
  // vectorises over the channels is used.
  static constexpr int kShuffleLanesPerChannel = 2;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::resize
