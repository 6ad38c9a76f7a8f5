// Chooses a CUDA kernel and its tile.
#include <algorithm>

#include "product.cuh"

namespace opgraft::deform {
namespace {

template <class T>
struct Choice {
  void (*kernel)(Problem<T>, Plan);
  int output_blocks;
  Launch launch;
  int64_t cost;
};

template <class T, class Tile, bool kExact>
Choice<T> consider(const Problem<T>& p, int slots) {
  const int output_blocks = divide_up(p.group_outputs(), Tile::kOutputs);
  const int64_t blocks =
      int64_t{divide_up(p.images * p.sites(), Tile::kSites)} * p.groups * output_blocks;
  const Launch launch{blocks, Tile::kWarps * kWarp, shared_bytes<T, Tile>(slots),
                      kProgrammaticDependentLaunch};
  // About the nanoseconds of a step: fixed, for sampling, and for multiplying.
  constexpr int kRate = kExact ? 3 : Tile::kByWarpgroups ? 52 : 28;
  constexpr int kStep = 100 + 10 * Tile::kSites + Tile::kSites * Tile::kOutputs / kRate;
  const bool fits = launch.shared_bytes + kStaticSharedBytes <=
                    size_t(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  return {multiply_tiles<T, Tile, kExact>, output_blocks, launch,
          fits ? divide_up(blocks, multiprocessors()) * kStep : INT64_MAX};
}

template <class T, bool kExact>
Choice<T> consider_narrow(const Problem<T>& p, int slots) {
  if constexpr (sizeof(T) == 2) {
    // Many offset groups are many taps to work out, for which more warps pay.
    if (slots >= 4) return consider<T, Tile<64, 64, 4, 8, 2>, kExact>(p, slots);
  }
  return consider<T, Tile<64, 64, 4, 4, 2>, kExact>(p, slots);
}

template <class T, bool kExact>
Choice<T> consider_widest(const Problem<T>& p, int slots) {
  if constexpr (sizeof(T) == 2) {
    if (has_warpgroups<T>()) return consider<T, WarpgroupTile, kExact>(p, slots);
  }
  // Splitting the operands takes registers, and leaves fewer for sums.
  return consider<T, Tile<256, kExact ? 48 : 96, 8, 4, 1>, kExact>(p, slots);
}

template <class T, bool kExact>
Choice<T> choose(const Problem<T>& p, int slots) {
  const Choice<T> choices[] = {
      consider<T, Tile<64, 16, 2, 4, 3>, kExact>(p, slots),
      consider_narrow<T, kExact>(p, slots),
      consider<T, Tile<128, kExact ? 32 : 64, 4, 4, 2>, kExact>(p, slots),
      consider_widest<T, kExact>(p, slots),
  };
  return *std::min_element(std::begin(choices), std::end(choices),
                           [](const auto& a, const auto& b) { return a.cost < b.cost; });
}

template <class T>
int slots_for(const Problem<T>& p) {
  constexpr int kStep = kStepPacks * kPack<T>;
  const int run = p.offset_channels();
  const int span = std::min(kStep, p.group_channels());
  const bool starts_at_steps = p.groups == 1 || p.group_channels() % span == 0;
  if (starts_at_steps && (run % span == 0 || span % run == 0)) return divide_up(span, run);
  return std::min({divide_up(span, run) + 1, p.offset_groups, kStepPacks});
}

template <class T>
bool suits_tensor_cores(const Problem<T>& p) {
  return p.group_channels() % kPack<T> == 0 && p.offset_channels() % kPack<T> == 0 &&
         p.channels <= 1 << 28 && p.workspace().is_affordable() &&
         (!p.x_channels_last || misalignment(p.x) == 0) && compiled_for(prepare<T>) >= 80;
}

}  // namespace

template <class T>
void convolve(const Cuda& ctx, const Problem<T>& p) {
  if (!suits_tensor_cores(p)) return convolve_generally(ctx, p);
  const auto space = p.workspace();
  const ChannelsLastCopy<T> copy{p.x, ctx.scratch<T>(space.x_bytes / sizeof(T)),
                                 p.x_channels_last ? 0 : p.images, p.channels, p.pixels()};
  Plan plan{};
  plan.packs = p.group_channels() / kPack<T>;
  plan.pixel_bytes = p.channels * sizeof(T);
  plan.steps = divide_up(plan.packs, kStepPacks) * p.taps();
  plan.slots = slots_for(p);
  Fragments& fragments = plan.fragments;
  fragments = {ctx.scratch<uint4>(space.weight_bytes / sizeof(uint4)),
               divide_up(p.group_outputs(), kTileOutputs), divide_up(plan.packs, 2), 0};
  plan.whole_steps = fragments.channel_tiles / kStepTiles * p.taps();
  fragments.count = p.groups * fragments.output_tiles * p.taps() * fragments.channel_tiles * kWarp;
  constexpr int kCopiers = ChannelsLastCopy<T>::kThreads;
  ctx.launch({divide_up(fragments.count, kCopiers) + copy.tiles(), kCopiers}, prepare<T>, p,
             fragments, copy);

  constexpr bool kIsFp32 = sizeof(T) == 4;
  const Choice<T> choice =
      p.allow_tf32 ? choose<T, false>(p, plan.slots) : choose<T, kIsFp32>(p, plan.slots);
  plan.offset_packs = p.offset_channels() / kPack<T>;
  plan.taps = p.taps();
  plan.kernel_width = p.horizontal.taps;
  plan.output_blocks = choice.output_blocks;
  plan.groups = p.groups;
  Problem<T> prepared = p;
  prepared.x = p.x_channels_last ? p.x : copy.to;
  ctx.launch(choice.launch, choice.kernel, prepared, plan);
}

template void convolve(const Cuda&, const Problem<float>&);
template void convolve(const Cuda&, const Problem<half>&);
template void convolve(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::deform
