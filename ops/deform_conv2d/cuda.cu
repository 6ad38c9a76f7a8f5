// Chooses a CUDA kernel and its tile.
#include <algorithm>

#include "implicit_gemm.cuh"

namespace opgraft::deform {
namespace {

template <class T>
struct Choice {
  void (*kernel)(Problem<T>, Plan) = nullptr;
  int output_blocks = 0;
  int split_steps = 0;
  Launch launch{0, 0};
  int64_t nanoseconds = INT64_MAX;
};

// Finds the tile and the number of splits with the lowest estimated time.
template <class T, bool k3xTf32>
class Chooser {
 public:
  Chooser(const Problem<T>& p, const Plan& plan, int max_splits)
      : p_(p), plan_(plan), max_splits_(max_splits) {}

  Choice<T> choose_guided() {
    using Tile = std::conditional_t<sizeof(T) == 2, CudaTuning::NarrowTileManyGroups,
                                    CudaTuning::NarrowTile>;
    consider<Guided<Tile>>();
    return best_;
  }

  Choice<T> choose() {
    consider<CudaTuning::SmallTile>();
    consider_narrow();
    consider_medium();
    consider_wide();
    return best_;
  }

 private:
  void consider_narrow() {
    if constexpr (sizeof(T) == 2) {
      if (plan_.step_groups >= CudaTuning::kManyOffsetGroups) {
        return consider<CudaTuning::NarrowTileManyGroups>();
      }
    }
    consider<CudaTuning::NarrowTile>();
  }

  void consider_medium() {
    consider<std::conditional_t<k3xTf32, CudaTuning::MediumTile3xTf32, CudaTuning::MediumTile>>();
    if constexpr (k3xTf32) {
      using Medium = WarpgroupTile3xTf32<CudaTuning::MediumTileWgmma3xTf32>;
      const int outputs = p_.group_outputs();
      const bool is_suited = outputs > Medium::kOutputs / 2 && outputs <= Medium::kOutputs;
      if (is_suited && has_wgmma<T, Medium>()) consider<Medium>();
    }
  }

  void consider_wide() {
    if constexpr (sizeof(T) == 2) {
      if (has_wgmma<T, WarpgroupTile>()) return consider<WarpgroupTile>();
    } else if constexpr (k3xTf32) {
      using Wide = WarpgroupTile3xTf32<CudaTuning::WideTileWgmma3xTf32>;
      if (has_wgmma<T, Wide>()) return consider<Wide>();
    }
    consider<std::conditional_t<k3xTf32, CudaTuning::WideTile3xTf32, CudaTuning::WideTile>>();
  }

  template <class Tile>
  void consider() {
    const int64_t tiles = count_tiles<Tile>(p_);
    for (int wanted = 1; wanted <= max_splits_; ++wanted) {
      const int steps = divide_up(plan_.steps, wanted);
      const int splits = divide_up(plan_.steps, steps);
      const size_t bytes =
          std::max(main_loop_bytes<Tile>(plan_.step_groups), result_bytes<T, Tile>(p_, splits));
      const int64_t nanoseconds = estimate<Tile>(tiles, splits, steps);
      if (bytes + kStaticSharedBytes > max_shared_bytes_ || nanoseconds >= best_.nanoseconds) {
        continue;
      }
      best_ = {
          multiply_tiles<T, Tile, k3xTf32>,
          divide_up(p_.group_outputs(), Tile::kOutputs),
          steps,
          {{tiles, splits}, Tile::kWarps * kWarp, bytes, kProgrammaticDependentLaunch, {1, splits}},
          nanoseconds};
    }
  }

  template <class Tile>
  int64_t estimate(int64_t tiles, int splits, int steps) const {
    constexpr int kProductsPerNs = Tile::kHasResiduals       ? CudaTuning::kWgmma3xTf32ProductsPerNs
                                   : k3xTf32                 ? CudaTuning::k3xTf32ProductsPerNs
                                   : Tile::kBlocksPerSm == 1 ? CudaTuning::kWideTileProductsPerNs
                                                             : CudaTuning::kProductsPerNs;
    constexpr int kProducts = Tile::kPixels * Tile::kOutputs;
    constexpr int kStepNs = CudaTuning::kStepFixedNs +
                            CudaTuning::kSampleNsPerPixel * Tile::kPixels +
                            kProducts / kProductsPerNs;
    const int usable_sms = splits > 2
                               ? divide_up(multiprocessors_ * CudaTuning::kClusteredSmPercent, 100)
                               : multiprocessors_;
    const int64_t blocks_per_sm = divide_up(tiles * splits, usable_sms);
    const int64_t step_ns = std::max<int64_t>(blocks_per_sm * kStepNs, CudaTuning::kStepLatencyNs);
    const int64_t reduction_ns =
        CudaTuning::kReductionFixedNs + blocks_per_sm * kProducts / CudaTuning::kReducedSumsPerNs;
    return step_ns * (steps + CudaTuning::kPrologueSteps) + (splits > 1 ? reduction_ns : 0);
  }

  const Problem<T>& p_;
  const Plan& plan_;
  int max_splits_;
  int multiprocessors_ = multiprocessors();
  size_t max_shared_bytes_ = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  Choice<T> best_;
};

template <class T>
Choice<T> choose(const Problem<T>& p, const Plan& plan, int max_splits) {
  constexpr bool kIsFp32 = sizeof(T) == 4;
  if (p.guidance.is_used()) return Chooser<T, kIsFp32>(p, plan, max_splits).choose_guided();
  if (p.allow_tf32) return Chooser<T, false>(p, plan, max_splits).choose();
  return Chooser<T, kIsFp32>(p, plan, max_splits).choose();
}

// The largest number of offset groups that the channels of one step belong to.
template <class T>
int count_step_groups(const Problem<T>& p) {
  constexpr int kStepChannels = kStepPacks * kPack<T>;
  const int per_group = p.offset_channels();
  const int span = std::min(kStepChannels, p.group_channels());
  const bool starts_at_steps = p.groups == 1 || p.group_channels() % span == 0;
  if (starts_at_steps && (per_group % span == 0 || span % per_group == 0))
    return divide_up(span, per_group);
  return std::min({divide_up(span, per_group) + 1, p.offset_groups, kStepPacks});
}

template <class T>
bool can_use_packs(const Problem<T>& p) {
  return p.group_channels() % kPack<T> == 0 && p.offset_channels() % kPack<T> == 0 &&
         p.channels <= kMaxTensorCoreChannels && p.workspace().is_within_budget() &&
         (!p.x_channels_last || misalignment(p.x) == 0);
}

template <class T>
bool should_multiply_in_registers(const Problem<T>& p) {
  if (p.guidance.is_used() || (sizeof(T) == 4 && p.allow_tf32)) return false;
  if (p.group_channels() <= CudaTuning::kSmallGroupChannels) return false;
  const bool fills_steps =
      std::min(p.group_channels(), p.offset_channels()) >= kStepPacks * kPack<T>;
  return p.group_outputs() <= (fills_steps ? CudaTuning::kMaxRegisterOutputsOfWideInputs
                                           : CudaTuning::kMaxRegisterOutputs);
}

template <class T>
void convolve_packs(const Cuda& ctx, const Problem<T>& p, bool in_registers, int max_splits) {
  const auto space = p.workspace();
  const ChannelsLastCopy<T> copy{p.x, ctx.scratch<T>(space.x_bytes / sizeof(T)),
                                 p.x_channels_last ? 0 : p.images, p.channels, p.pixels()};
  Plan plan{};
  plan.packs = p.group_channels() / kPack<T>;
  plan.pixel_bytes = p.channels * sizeof(T);
  plan.steps = divide_up(plan.packs, kStepPacks) * p.taps();
  plan.step_groups = count_step_groups(p);
  Fragments& fragments = plan.fragments;
  fragments.data = ctx.scratch<uint4>(space.weight_bytes / sizeof(uint4));
  fragments.output_tiles = divide_up(p.group_outputs(), kTileOutputs);
  fragments.channel_tiles = divide_up(plan.packs, 2);
  fragments.taps = p.taps();
  fragments.group_channels = p.group_channels();
  fragments.group_outputs = p.group_outputs();
  plan.whole_steps = fragments.channel_tiles / kStepTiles * p.taps();
  fragments.is_sliced = in_registers;
  fragments.tap_packs = plan.packs;
  fragments.depth_packs = plan.packs * p.taps();
  fragments.count = p.groups * fragments.output_tiles * p.taps() *
                    (in_registers ? plan.packs * kTileOutputs : fragments.channel_tiles * kWarp);
  constexpr int kPrepareThreads = ChannelsLastCopy<T>::kThreads;
  ctx.launch({divide_up(fragments.count, kPrepareThreads) + copy.tiles(), kPrepareThreads, 0,
              kProgrammaticDependentLaunch},
             prepare<T>, p, fragments, copy);

  Problem<T> prepared = p;
  prepared.x = p.x_channels_last ? p.x : copy.to;
  if (in_registers) return launch_register_gemm(ctx, prepared, fragments, max_splits);

  const Choice<T> choice = choose(p, plan, max_splits);
  plan.split_steps = choice.split_steps;
  plan.offset_packs = p.offset_channels() / kPack<T>;
  plan.taps = p.taps();
  plan.kernel_width = p.horizontal.taps;
  plan.output_blocks = choice.output_blocks;
  plan.groups = p.groups;
  ctx.launch(choice.launch, choice.kernel, prepared, plan);
}

}  // namespace

template <class T>
void convolve(const Cuda& ctx, const Problem<T>& p) {
  const int architecture = compiled_for(prepare<T>);
  const bool in_registers = should_multiply_in_registers(p);
  if (architecture < 80 || !can_use_packs(p) ||
      (!in_registers && p.group_channels() < CudaTuning::kMinPackedChannels)) {
    return convolve_unpacked(ctx, p);
  }
  if (try_explicit_gemm(ctx, p, max_splits(architecture))) return;
  convolve_packs(ctx, p, in_registers, max_splits(architecture));
}

template void convolve(const Cuda&, const Problem<float>&);
template void convolve(const Cuda&, const Problem<half>&);
template void convolve(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::deform
