// Chooses the kernel for channels that are few, or that do not fill packs.
#include <algorithm>

#include "small_groups.cuh"
#include "unpacked.cuh"

namespace opgraft::deform {
namespace {

template <class Tile, class T>
void launch(const Cuda& ctx, const Problem<T>& p, int max_splits) {
  const int64_t tiles = count_tiles<Tile>(p);
  const int64_t wave = CudaTuning::kUnpackedSplitBlocksPerSm * multiprocessors();
  const int wanted_splits = int(std::clamp<int64_t>(wave / tiles, 1, max_splits));

  UnpackedPlan plan{plan_chunks(p)};
  plan.split_channels = round_up(divide_up(p.group_channels(), wanted_splits), plan.channel_unit);
  plan.chunk_channels = std::min(plan.chunk_channels, plan.split_channels);
  plan.output_blocks = divide_up(p.group_outputs(), Tile::kOutputs);
  plan.groups = p.groups;

  const int splits = divide_up(p.group_channels(), plan.split_channels);
  const size_t bytes = std::max(chunk_bytes<T, Tile>(plan), result_bytes<T, Tile>(p, splits));
  ctx.launch(
      {{tiles, splits}, Tile::kWarps * kWarp, bytes, kProgrammaticDependentLaunch, {1, splits}},
      multiply_unpacked<T, Tile>, p, plan);
}

template <int Outputs, class T>
bool try_small_groups(const Cuda& ctx, const Problem<T>& p) {
  using Group = SmallGroup<T, Outputs>;
  static_assert(sizeof(float) * (2 + kSmallGroupChannels * CudaTuning::kMaxSmallGroupTaps) *
                    Outputs <
                CudaTuning::kMaxSmallGroupBytes);
  if (p.group_outputs() > Outputs) return false;
  const size_t group_bytes = sizeof(typename Group::Quad) * Group::pitch(p);
  const int fitting = int(CudaTuning::kMaxSmallGroupBytes / group_bytes);
  const int groups =
      p.x_channels_last ? std::min({p.groups, fitting, CudaTuning::kAdjacentGroups}) : 1;
  const int pixels = CudaTuning::kSmallGroupThreads / groups;
  const SmallGroupsGrid grid{divide_up(p.groups, groups), p.horizontal.out, p.vertical.out};
  const int64_t blocks = int64_t{divide_up(p.images * p.out_pixels(), pixels)} * grid.group_blocks;
  ctx.launch({blocks, {groups, pixels}, groups * group_bytes, kProgrammaticDependentLaunch},
             convolve_small_groups<T, Outputs>, p, grid);
  return true;
}

template <class T>
bool has_many_small_groups(const Problem<T>& p) {
  const int64_t threads = int64_t{p.images} * p.out_pixels() * p.groups;
  return p.group_channels() <= kSmallGroupChannels && p.channels <= kMaxTensorCoreChannels &&
         p.taps() <= CudaTuning::kMaxSmallGroupTaps &&
         threads >= int64_t{CudaTuning::kMinSmallGroupThreadsPerSm} * multiprocessors() &&
         !p.guidance.is_used();
}

}  // namespace

template <class T>
void convolve_unpacked(const Cuda& ctx, const Problem<T>& p) {
  using Small = CudaTuning::UnpackedSmallTile;
  using Narrow = CudaTuning::UnpackedNarrowTile;
  using Wide = CudaTuning::UnpackedWideTile;
  if (has_many_small_groups(p) && (try_small_groups<4>(ctx, p) || try_small_groups<16>(ctx, p) ||
                                   try_small_groups<32>(ctx, p))) {
    return;
  }
  const int architecture = compiled_for(multiply_unpacked<T, Small>);
  const int weights = p.group_outputs() * p.group_channels() * p.taps();
  const int splits = max_splits(architecture);
  if (architecture < 80 || p.channels > kMaxTensorCoreChannels || p.taps() > kChunkDepth<T> ||
      weights < CudaTuning::kMinUnpackedWeights) {
    return convolve_generic(ctx, p);
  }
  if (count_tiles<Wide>(p) < multiprocessors()) return launch<Small>(ctx, p, splits);
  if (p.group_outputs() <= Narrow::kOutputs) return launch<Narrow>(ctx, p, splits);
  launch<Wide>(ctx, p, splits);
}

template void convolve_unpacked(const Cuda&, const Problem<float>&);
template void convolve_unpacked(const Cuda&, const Problem<half>&);
template void convolve_unpacked(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::deform
