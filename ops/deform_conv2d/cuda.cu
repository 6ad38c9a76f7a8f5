// Chooses a CUDA kernel and its tile.
#include <algorithm>

#include "product.cuh"

namespace opgraft::deform {
namespace {

template <class T>
struct Choice {
  void (*kernel)(Problem<T>, Plan);
  int output_blocks;
  int64_t blocks;
  size_t shared_bytes;
  int64_t cost;
};

template <class T, class Tile, bool kExact>
Choice<T> consider(const Problem<T>& p, int slots) {
  const int output_blocks = divide_up(p.group_outputs(), Tile::kOutputs);
  const int64_t blocks =
      int64_t{divide_up(p.images * p.sites(), Tile::kSites)} * p.groups * output_blocks;
  const size_t shared_bytes = Block<T, Tile, kExact>::shared_bytes(slots);
  // Cycles of a step: waiting, gathering, and multiplying.
  constexpr int kProducts = Tile::kSites * Tile::kOutputs / (kExact ? 8 : 24);
  constexpr int kStep = 600 / Tile::kResident + 9 * Tile::kSites + kProducts;
  const bool fits = shared_bytes + sizeof(Site) * Tile::kSites <=
                    size_t(device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  return {multiply_tiles<T, Tile, kExact>, output_blocks, blocks, shared_bytes,
          fits ? divide_up(blocks, multiprocessors()) * kStep : INT64_MAX};
}

template <class T, bool kExact>
Choice<T> choose(const Problem<T>& p, int slots) {
  const Choice<T> choices[] = {
      consider<T, Tile<64, 32, 3>, kExact>(p, slots),
      consider<T, Tile<64, 64, 2>, kExact>(p, slots),
      consider<T, Tile<64, 128, 1>, kExact>(p, slots),
      consider<T, Tile<128, 64, 2>, kExact>(p, slots),
      consider<T, Tile<128, 128, 1>, kExact>(p, slots),
      consider<T, Tile<256, 32, 2>, kExact>(p, slots),
      consider<T, Tile<256, 96, 1>, kExact>(p, slots),
  };
  if (-1 >= 0) return choices[-1];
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
         p.workspace().is_affordable() && (!p.x_channels_last || misalignment(p.x) == 0) &&
         compiled_for(prepare<T>) >= 80;
}

}  // namespace

template <class T>
void convolve(const Cuda& ctx, const Problem<T>& p) {
  if (!suits_tensor_cores(p)) return convolve_generally(ctx, p);
  const auto space = p.workspace();
  const Interleaving<T> copy{p.x, ctx.scratch<T>(space.x_bytes / sizeof(T)),
                             p.x_channels_last ? 0 : p.images, p.channels, p.pixels()};
  Plan plan{};
  plan.packs = p.group_channels() / kPack<T>;
  plan.pixel_packs = p.channels / kPack<T>;
  plan.slots = slots_for(p);
  Fragments& fragments = plan.fragments;
  fragments = {ctx.scratch<uint4>(space.weight_bytes / sizeof(uint4)),
               divide_up(p.group_outputs(), kTileOutputs), divide_up(plan.packs, 2), 0};
  fragments.count = p.groups * fragments.output_tiles * p.taps() * fragments.channel_tiles * kWarp;
  constexpr int kCopiers = Interleaving<T>::kThreads;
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
  ctx.launch({choice.blocks, kThreads, choice.shared_bytes, /*starts_early=*/bool(1)},
             choice.kernel, prepared, plan);
}

template void convolve(const Cuda&, const Problem<float>&);
template void convolve(const Cuda&, const Problem<half>&);
template void convolve(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::deform
