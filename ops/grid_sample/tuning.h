// The tuning table of grid_sample: its thresholds and tile sizes, by architecture.
//
// docs/benchmarks.md times the op as a whole. No figure is recorded for a single value unless its
// comment gives one, so the comments say what each value trades off.
#pragma once

#include <cstddef>
#include <cstdint>

namespace opgraft::grid_sample {

// For both devices.
struct CommonTuning {
  // A grid counts as scattered if most consecutive points are more than this many pixels apart.
  // A lower value uses the methods for scattered grids on more grids that the cache would serve.
  static constexpr float kScatteredDistance = 16;
};

// For sm_90. The op has been timed only on an H100 and an H200.
struct Sm90Tuning {
  // ---- All kernels ----

  // Larger blocks make larger tiles, with less halo per point, but fewer blocks.
  static constexpr int kBlockThreads = 256;

  // The kernels without tiles halve their blocks, down to this size, until each SM has this many.
  // Over 418 drawn cases, no fixed size was more than 1% faster or slower on average.
  static constexpr int kMinBlockThreads = 64;
  static constexpr int kMinBlocksPerSm = 2;

  // The channels in a texel, which one load fetches together. More of them need fewer loads, but
  // more registers and shared memory.
  static constexpr int kTexelChannels = 4;

  // Channels are split across blocks to fill the GPU once. They are split further, up to this many
  // waves, while each block keeps kMinChannelsForExtraWaves. The second wave evens out the first,
  // but every block computes the windows of its points again.
  static constexpr int64_t kChannelSplitWaves = 2;
  static constexpr int kMinChannelsForExtraWaves = 16;

  // ---- sample_tiles ----

  // The major version. Turing's shared memory holds only one bounding box, so no other block could
  // compute while it is loaded.
  static constexpr int kMinTiledComputeCapability = 8;

  // For K taps along each of D axes. Copying a bounding box pays off for bicubic, and for bilinear
  // and trilinear if one load fetches two pixels. On smooth grids, sample_planes took 0.7 to 1.2
  // times as long as tiles for nearest and for bilinear in fp32, mostly less than 1.
  template <int K, int D, class T>
  static constexpr bool kUsesTiles = (K == 4 && D == 2) || (K == 2 && sizeof(T) == 2);

  // With more pixels of x per point, most of a bounding box would be copied but never read.
  static constexpr int64_t kMaxTiledPixelsPerPoint = 3;

  // A call with fewer outputs has too few tiles to fill the GPU.
  static constexpr int kMinTiledOutputs = 1 << 19;

  // Tiles overhang the edges of y. They are used only if at least one in this many of their slots
  // is a real point, since the others are wasted work.
  static constexpr int64_t kMaxTileSlotsPerPoint = 2;

  // A wider y gets tiles that are one warp wide, whose stores coalesce fully. A narrower one is
  // split into equal parts instead, so that its last tile is not nearly empty.
  static constexpr int kMaxEvenlySplitWidth = 256;

  // More points make a larger tile, with less halo per point. But a thread keeps the weights of all
  // its points in registers.
  static constexpr int kTilePointsPerThread = 4;
  static constexpr int kBicubicTilePointsPerThread = 2;

  // The occupancy for __launch_bounds__. More blocks overlap their copying and computing, but leave
  // each thread fewer registers. A kernel compiled for at most four channels has no loop over
  // texels, which frees the registers for another block.
  static constexpr int kTileBlocksPerSm2d = 4;
  static constexpr int kTileBlocksPerSm3d = 3;
  static constexpr int kExtraBlocksForOneTexel = 1;

  // The texels in a block's shared memory: 32 KiB for 16-bit types, and for fp32 what the limit of
  // 48 KiB leaves. More of them let more bounding boxes fit, but fewer blocks run on an SM.
  static constexpr int kBoxTexels16Bit = 4096;
  static constexpr int kBoxTexelsFp32 = 3056;

  // A plane of up to this many pixels always gets room in shared memory, so that every bounding box
  // fits. Where that exceeds the usual size, as it can in fp32, it costs one resident block.
  static constexpr int kMaxWholePlaneTexels = 4096;
  static constexpr int kBlocksPerSmWithWholePlane = 3;
  static constexpr int kBlocksPerSmWithUsualBox = 4;

  // Rows in shared memory are padded to a multiple of this many texels, if there is room. A column
  // then has the same banks in every row, which reduces bank conflicts if a warp's points cross
  // rows.
  static constexpr int kBoxPitchMultiple = 16;

  // The loads per plane that a thread issues together to copy a box. More would cost occupancy.
  static constexpr int kBoxLoadsInFlight = 4;

  // ---- sample_planes and sample_few_channels ----

  // The occupancy that is assumed for sample_planes when its channels are split. A higher value
  // splits them further.
  static constexpr int kPlanesBlocksPerSm = 6;

  // A call with at most this many outputs for each SM has a thread for each. Bicubic at 31 points
  // of 32x17x200x334 then takes 0.62 times as long. On a smooth grid, threads gain less from it.
  static constexpr int kMaxSpreadListOutputsPerSm = 512;
  static constexpr int kMaxSpreadOutputsPerSm = 128;

  // In large planes, much longer lists gain too, since the blocks then go through x one plane after
  // another. 44,956 points of 1x16x37x64x64 take 0.83 times as long, but 28,110 points of
  // 1x4x113x200 would take 1.25 times (H100).
  static constexpr int kMinLargePlanePixels = 1 << 16;
  static constexpr int kMaxSpreadListOutputsPerSmInLargePlanes = 16384;

  // A thread of sample_few_channels takes several points if each has few taps, so that it has about
  // a dozen loads in flight. For 8x1x1024x1024 in fp32, one to four take 61, 52, 51 and 50 µs.
  template <int Channels>
  static constexpr int kFewChannelsPointsPerThread = Channels <= 2 ? 3 : 2;
  static constexpr int kFewChannelsMaxTapsForSeveralPoints = 4;

  // Fewer points than this many for each SM are all in flight at once with a thread each. One point
  // and three took the same time at that size.
  static constexpr int kFewChannelsMinPointsPerSm = 2048;

  // A list of points, or a grid that reads one in this many pixels, may be bound by scattered reads
  // of DRAM, and also keeps one point per thread. For 81 points of 7040x1x55x128, that takes 0.91
  // times as long if they scatter, but 1.07 times if they are neighbours.
  static constexpr int kMinSparsePixelsPerPoint = 64;

  // Its occupancy for __launch_bounds__. More blocks hide more latency, but leave each thread fewer
  // registers. The higher value is for a thread with at most kFewChannelsFewLoads taps in all.
  static constexpr int kFewChannelsBlocksPerSm = 5;
  static constexpr int kFewChannelsFewLoads = 8;
  static constexpr int kFewChannelsBlocksPerSmWithFewLoads = 8;

  // The same for three 16-bit channels, which bilinear loads as words. A flow on 3x3x512x512 takes
  // 7.7 µs with five blocks, 7.2 with six and 7.3 with eight, and 9.2 element by element (H200).
  static constexpr int kFewChannelsBlocksPerSmWithPixelPairs = 6;

  // ---- sample_resident_planes ----

  // A grid is a list of points if its other extents multiply to at most this.
  static constexpr int kMaxListWidth = 16;

  // The list of each image has at least this many points, and the call this many taps. With fewer,
  // the copy was mostly not repaid. 40,256 points of 1x21x128x256 take 0.36 times as long.
  static constexpr int kMinResidentPoints = 1024;
  static constexpr int kMinResidentTaps = 1 << 20;

  // With this many channels, each SM copies other planes, and smaller calls gain too. So does any
  // grid on small planes: a flow on 32x128x17x26 takes 0.65 times as long, but on 64x64
  // pixels 1.16.
  static constexpr int kManyPlanes = 48;
  static constexpr int kMinResidentPointsOfManyPlanes = 64;
  static constexpr int kMinResidentTapsOfManyPlanes = 1 << 17;
  static constexpr int kMaxSmallPlanePixels = 2048;

  // The planes of a block that has few points. For 176 points of 32x128x63x72, this limit saved
  // 21%.
  static constexpr int kSmallResidentBytes = 40 * 1024;

  static constexpr int kMaxResidentThreads = 1024;
  static constexpr int kMaxResidentChannels = 32;

  // The points whose coordinates a thread loads together.
  template <int K, int D>
  static constexpr int kResidentPointsPerThread = K == 4 || D == 3 ? 2 : 4;

  // The estimated cycles of a block: its start, the copy, and for each warp of points, the windows
  // (for each tap along an axis) and one tap of one channel with its bank conflicts.
  static constexpr int kResidentStartCycles = 2000;
  static constexpr int kResidentBytesPerCycle = 32;
  static constexpr int kResidentWindowCycles = 4;
  static constexpr int kResidentTapCycles = 4;

  // ---- sample_packs ----

  // Windows with more taps, which means tricubic's 64, get only the generic form of this kernel.
  // They are rare, and slow to compile.
  static constexpr int kMaxSpecializedTaps = 16;

  // How the channels of a point are divided among threads. More channels per thread amortise the
  // window's arithmetic. Two threads with a 16-byte pack each read a whole 32-byte sector.
  static constexpr int kScalarsPerThread = 4;
  static constexpr int kPacksPerThread = 2;
  static constexpr int kMinThreadsPerPoint = 2;

  // A call with at most this many packs for each SM has a thread for each: 1x2048x25x42 takes 0.54
  // times as long. Close to the limit, nearest took 5% longer.
  static constexpr int kMaxSpreadPacksPerSm = 4096;

  // ---- interleave_if_scattered ----

  // A call with fewer outputs is too short to hide a second launch.
  static constexpr int kMinInterleavedOutputs = 1 << 20;

  // A larger x is never copied, which bounds the workspace.
  static constexpr int kMaxInterleavedInputs = 1 << 27;

  // The copy reads all of x. It pays off only if the call reads at least one row of a window for
  // this many pixels of x.
  static constexpr int kMaxPixelsPerWindowRow = 2;

  // More blocks copy faster, but take longer to exit for a smooth grid, and leave less room for the
  // sampling kernel, which starts alongside.
  static constexpr int kInterleaveBlocksPerSm = 2;

  // The texels that a thread loads together. More of them hide more latency, but take registers.
  static constexpr int kInterleaveLoadsInFlight = 4;
};

// For x86-64, the only CPU architecture on which the op has been timed.
struct X86Tuning {
  // The points whose windows are computed together. More of them amortise the per-channel overhead,
  // as long as the windows and their pixels stay in the L1 cache.
  static constexpr int kBatchPoints = 512;

  // The work in one task. Larger tasks cost less to schedule, and smaller ones balance better
  // across threads.
  static constexpr int kTapsPerTask = 1 << 17;

  // The planes that reuse one batch of windows. What they read must stay cached. For a smooth grid
  // that is a few rows of each plane. For a scattered grid it is whole planes, and 16 large ones
  // would overflow the cache, so they are also limited by size.
  static constexpr int kMaxPlanesPerGroup = 16;
  static constexpr size_t kScatteredCacheBytes = 4'000'000;

  // The pairs of points that are tested to classify the grid. More of them misjudge it less often,
  // but are serial work before the threads start.
  static constexpr int kScatterProbes = 32;

  // The rows of the windows that are gathered before they are blended. More rows need fewer passes
  // over the sums, but a larger buffer in the L1 cache.
  static constexpr int kRowsPerPass = 4;

  // Software prefetching: how often and how far ahead for contiguous tensors, and how far ahead for
  // channels-last. Too near, and the line arrives late; too far, and a curved grid never reads it.
  static constexpr int kPointsPerPrefetch = 4;
  static constexpr int kPrefetchRowsAhead = 2;
  static constexpr int kPrefetchPixelsAhead = 256;

  // The channels that one vectorised step blends in a channels-last tensor. A call takes the widest
  // that its channel count fills.
  static constexpr int kWideChannels = 16;
  static constexpr int kNarrowChannels = 4;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::grid_sample
