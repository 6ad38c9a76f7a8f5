// The tuning table of the sparse ops: their tile sizes and table sizes, by architecture.
#pragma once

namespace opgraft::sparse {

// How a block of the implicit GEMM divides its work.
template <int RowWarps, int MinFragments, int MaxFragments, int ColumnWarps, int WarpColumns,
          int DepthWarps, int Stages, int BlocksPerSm>
struct TileShape {
  // Warps along the output rows, and the fragments of 16 rows that each has. The kernel has a loop
  // for each number of fragments, and takes the one that divides the rows in use most evenly.
  static constexpr int kRowWarps = RowWarps;
  static constexpr int kMinFragments = MinFragments;
  static constexpr int kMaxFragments = MaxFragments;
  // Warps along the output channels, and the channels that each has.
  static constexpr int kColumnWarps = ColumnWarps;
  static constexpr int kWarpColumns = WarpColumns;
  // Warps that share the depth of a step (split-K), and add their sums at the end.
  static constexpr int kDepthWarps = DepthWarps;
  static constexpr int kStages = Stages;
  static constexpr int kBlocksPerSm = BlocksPerSm;
  // The blocks of a cluster. They take turns at the steps (split-K), and add their sums at the end.
  static constexpr int kDepthBlocks = 1;
  static constexpr bool kUsesWgmma = false;
  static constexpr bool kKeepsFeaturesInL1 = false;
};

// A tile for wgmma, in 16-bit types. Each warpgroup of four warps has 64 rows and all columns.
template <int Warpgroups, int Columns, int DepthBlocks, int Stages>
struct WarpgroupShape : TileShape<4 * Warpgroups, 1, 1, 1, Columns, 1, Stages, 1> {
  static constexpr int kDepthBlocks = DepthBlocks;
  static constexpr bool kUsesWgmma = true;
  // Neighbouring rows read the same inputs. That saves about 2 us for each layer below.
  static constexpr bool kKeepsFeaturesInL1 = true;
};

// How a block divides its work where all weights are in shared memory.
template <int Columns, int Warps, int RowGroups, int SlicesInFlight>
struct ResidentShape {
  static constexpr int kColumns = Columns;
  static constexpr int kWarps = Warps;
  // The groups of eight rows in a warp. More of them share each read of the weights.
  static constexpr int kRowGroups = RowGroups;
  // The slices of the depth whose neighbours a warp loads at once.
  static constexpr int kSlicesInFlight = SlicesInFlight;
};

// For sm_90. The times are an H200's, for 3x3x3 submanifold layers in fp16 with as many input as
// output channels, on a LiDAR frame.
struct Sm90Tuning {
  // 80,000 rows: 11.6 us; 14.2 with the best tile of the implicit GEMM.
  using Resident16Channels = ResidentShape<16, 20, 4, 2>;
  // 69,000 rows: 20.0 us; 22.4 with 18 warps of 4 groups, which get too few registers.
  using Resident32Channels = ResidentShape<32, 12, 6, 2>;
  // Larger weights would leave too little of the L1 cache for the neighbours.
  static constexpr int kMaxResidentBytes = 128 * 1024;

  // 69,000 rows: 21.7 us; 24.9 with two fragments and five blocks.
  using For32Channels = TileShape<4, 2, 3, 1, 32, 1, 2, 3>;
  // 30,000 rows: 26.6 us; 28.8 with two blocks of eight warps.
  using For64Channels = TileShape<1, 3, 5, 2, 32, 2, 3, 3>;
  // 10,000 rows: 34.6 us. With four warps it is as fast alone, but takes 53 us in a network,
  // probably since two such blocks fit on an SM, and early launches then spread them unevenly.
  using For128Channels = TileShape<1, 3, 6, 4, 32, 2, 4, 1>;

  // 30,000 rows: 22.6 us on an H100. Three stages took 4 us more than four.
  using Wgmma64Channels = WarpgroupShape<4, 64, 1, 4>;
  // 10,000 rows: 26.7 us on an H100. A fourth stage, which takes from the L1 cache, cost 3 us.
  // Without the cluster, each SM would read all weights from L2 for only 80 rows.
  using Wgmma128Channels = WarpgroupShape<3, 128, 2, 3>;
};

// The hash tables, on both devices, and the CUDA kernels that use them.
struct MapTuning {
  // Runs of four slots for each input of a lookup. Most searches fail, and a failing search goes on
  // to the next empty slot, so this table is kept at most an eighth full.
  static constexpr int kRunsPerInput = 2;
  // The taps along the last axis that a thread looks up at once. Most kernels have three.
  static constexpr int kSearchesInFlight = 3;
  // Possible outputs for each run of four slots. That bound is loose, since neighbouring inputs
  // share most of their outputs, so a table that could get three quarters full seldom does.
  static constexpr int kOutputsPerRun = 3;

  // These fill an SM of sm_90 with threads, since the kernels mostly wait for L2.
  static constexpr int kBlockThreads = 256;
  static constexpr int kBlocksPerSm = 8;
  // Each block of the prefix sum waits for all earlier ones, so they are few and large.
  static constexpr int kNumberingThreads = 1024;
  static constexpr int kNumberingBlocksPerSm = 1;
  static constexpr int kCandidatesInFlight = 8;
};

// For x86-64, the only CPU architecture on which the ops have been timed.
struct X86Tuning {
  // The output rows in one task of a lookup.
  static constexpr int kLookupGrain = 1024;
  // The rows that share one pass over the weights. Their sums have to stay in the cache.
  static constexpr int kBlockRows = 128;
  // The rows whose sums are in registers at once, two vectors each. AVX2 has 16 registers.
  static constexpr int kTileRows = 4;
};

// No other architecture has been measured, so every GPU and every CPU uses these values.
using CudaTuning = Sm90Tuning;
using CpuTuning = X86Tuning;

}  // namespace opgraft::sparse
