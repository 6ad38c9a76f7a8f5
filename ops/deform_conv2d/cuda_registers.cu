// Chooses the tile of multiply_in_registers, and launches it.
#include <algorithm>

#include "register_gemm.cuh"

namespace opgraft::deform {
namespace {

template <class Tile, class T>
void launch(const Cuda& ctx, const Problem<T>& p, const Fragments& fragments, int max_splits) {
  const int64_t tiles = count_tiles<Tile>(p);
  const int64_t wave = int64_t{Tile::kBlocksPerSm} * multiprocessors();
  const int slices = divide_up<int>(fragments.depth_packs, kSlicePacks);
  const int64_t affordable =
      std::min<int64_t>(wave / tiles, slices / CudaTuning::kMinSlicesPerSplit);
  const int wanted_splits = int(std::clamp<int64_t>(affordable, 1, max_splits));
  const RegisterPlan plan{fragments,
                          p.channels * int{sizeof(T)},
                          divide_up(slices, wanted_splits) * kSlicePacks,
                          p.offset_channels() / kPack<T>,
                          p.horizontal.taps,
                          divide_up(p.group_outputs(), Tile::kOutputs),
                          p.groups};
  const int splits = divide_up<int>(fragments.depth_packs, plan.split_packs);
  ctx.launch({{tiles, splits},
              Tile::kWarps * kWarp,
              result_bytes<T, Tile>(p, splits),
              kProgrammaticDependentLaunch,
              {1, splits}},
             multiply_in_registers<T, Tile>, p, plan);
}

}  // namespace

template <class T>
void launch_register_gemm(const Cuda& ctx, const Problem<T>& p, const Fragments& fragments,
                          int max_splits) {
  const auto fits = [&](auto tile) { return p.group_outputs() <= decltype(tile)::kOutputs; };
  using Smallest = CudaTuning::SmallestRegisterTile;
  using Small = CudaTuning::SmallRegisterTile;
  if (fits(Smallest{})) return launch<Smallest>(ctx, p, fragments, max_splits);
  if (fits(Small{})) return launch<Small>(ctx, p, fragments, max_splits);
  launch<CudaTuning::MediumRegisterTile>(ctx, p, fragments, max_splits);
}

template void launch_register_gemm(const Cuda&, const Problem<float>&, const Fragments&, int);
template void launch_register_gemm(const Cuda&, const Problem<half>&, const Fragments&, int);
template void launch_register_gemm(const Cuda&, const Problem<bfloat16>&, const Fragments&, int);

}  // namespace opgraft::deform
