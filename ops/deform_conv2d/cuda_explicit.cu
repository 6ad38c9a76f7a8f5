// Decides whether a call takes the explicit GEMM, and launches its two kernels.
#include <algorithm>

#include "columns.cuh"
#include "explicit_gemm.cuh"

namespace opgraft::deform {
namespace {

template <class T>
const uint4* launch_columns(const Cuda& ctx, const Problem<T>& p) {
  const int pixels = p.images * p.out_pixels();
  auto* columns = ctx.scratch<uint4>(pixels * p.channels / kPack<T> * p.taps());
  const ChunkPlan plan = plan_chunks(p);
  const int chunks = divide_up(p.channels, plan.chunk_channels);
  ctx.launch({divide_up(pixels, ColumnsTile::kPixels) * chunks, ColumnsTile::kWarps * kWarp,
              chunk_bytes<T, ColumnsTile>(plan), kProgrammaticDependentLaunch},
             write_columns<T>, p, plan, FastDivmod(chunks), columns);
  return columns;
}

// The most splits of the depth with which all blocks still run at once. Clusters of two can use
// every SM, and larger ones only some.
int count_splits(int64_t tiles, int steps, int max_splits) {
  const int sms = multiprocessors();
  const int64_t in_pairs = std::min<int64_t>(sms / tiles, 2);
  const int64_t in_larger_clusters = sms * CudaTuning::kExplicitClusteredSmPercent / 100 / tiles;
  const int most = std::clamp(steps / CudaTuning::kMinExplicitStepsPerSplit, 1, max_splits);
  return int(std::clamp<int64_t>(std::max(in_pairs, in_larger_clusters), 1, most));
}

// Launches nothing and returns false if this GPU cannot run the tile.
template <class Tile, class T>
bool try_tile(const Cuda& ctx, const Problem<T>& p, int max_splits) {
  constexpr size_t kBytes = sizeof(uint4) * Tile::kStages * Tile::kStagePacks;
  static_assert(kBytes >= sizeof(float) * Tile::kOutputs * kResultPitch<Tile>);
  const size_t room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  if (kBytes + kStaticSharedBytes > room ||
      (sizeof(T) == 2 && !warpgroup::is_compiled_in(multiply_columns<T, Tile>))) {
    return false;
  }
  const int64_t tiles = count_tiles<Tile>(p);
  const int depth_packs = p.group_channels() / kPack<T> * p.taps();
  const int steps = divide_up(depth_packs, kLinePacks);
  const int split_steps = divide_up(steps, count_splits(tiles, steps, max_splits));
  const int splits = divide_up(steps, split_steps);
  const ExplicitPlan plan{launch_columns(ctx, p), depth_packs, split_steps * kLinePacks,
                          divide_up(p.group_outputs(), Tile::kOutputs), p.groups};
  ctx.launch(
      {{tiles, splits}, Tile::kWarps * kWarp, kBytes, kProgrammaticDependentLaunch, {1, splits}},
      multiply_columns<T, Tile>, p, plan);
  return true;
}

}  // namespace

template <class T>
bool try_explicit_gemm(const Cuda& ctx, const Problem<T>& p, int max_splits) {
  const int pixels = p.images * p.out_pixels();
  // The columns then fit in the part of the workspace that is meant for reordered weights.
  const bool weights_outweigh_columns = pixels <= p.group_outputs();
  const bool has_many_weights =
      p.group_outputs() * p.group_channels() * p.taps() >= CudaTuning::kMinExplicitWeights;
  const bool chunks_are_packs = p.taps() <= kChunkDepth<T> / kPack<T>;
  // So few pixels fill the GPU only if the depth can be split.
  if (!weights_outweigh_columns || !has_many_weights || !chunks_are_packs || max_splits == 1 ||
      misalignment(p.weight) != 0) {
    return false;
  }
  if constexpr (sizeof(T) == 4) {
    return pixels <= CudaTuning::kMaxExplicit3xTf32Pixels &&
           try_tile<CudaTuning::ExplicitTile3xTf32>(ctx, p, max_splits);
  } else {
    using Small = CudaTuning::SmallExplicitTile;
    return 2 * count_tiles<Small>(p) <= multiprocessors()
               ? try_tile<Small>(ctx, p, max_splits)
               : try_tile<CudaTuning::LargeExplicitTile>(ctx, p, max_splits);
  }
}

template bool try_explicit_gemm(const Cuda&, const Problem<float>&, int);
template bool try_explicit_gemm(const Cuda&, const Problem<half>&, int);
template bool try_explicit_gemm(const Cuda&, const Problem<bfloat16>&, int);

}  // namespace opgraft::deform
