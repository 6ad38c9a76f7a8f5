// Chooses a CUDA kernel and its grid.
#include <algorithm>

#include "direct.cuh"
#include "tiled.cuh"

namespace opgraft {
namespace grid_sample {
namespace {

template <int N, class T>
bool is_aligned(const T* data) {
  return reinterpret_cast<uintptr_t>(data) % sizeof(Pack<T, N>) == 0;
}

// Channels per block, a multiple of `group`. More of them spread the cost of finding the windows,
// so they are split only as far as it takes to fill the GPU.
int channel_share(int channels, int group, int64_t blocks, int blocks_per_sm) {
  const int64_t room = int64_t{blocks_per_sm} * device_attribute(cudaDevAttrMultiProcessorCount);
  const int shares = int(std::max<int64_t>(room / blocks, 1));
  return divide_up(divide_up(channels, shares), group) * group;
}

template <int K, int D, class T>
bool launch_tiles(const Cuda& ctx, const Problem<T>& p) {
  using Shape = Tile<K, D>;
  const int64_t across = divide_up(p.extents[0], Shape::kWidth);
  const int64_t down = divide_up(p.extents[1], Shape::kHeight);
  const int64_t layers = int64_t{divide_up(p.extents[2], Shape::kDepth)} * p.images;
  const int64_t tiles = across * down * layers;
  const bool mostly_full = tiles * kThreads * Shape::kPoints <= int64_t{2} * p.images * p.points;
  const bool boxes_can_fit = p.pixels <= std::max<int64_t>(int64_t{3} * p.points, Shape::kTexels);
  const bool worthwhile = p.channels > 1 && mostly_full && boxes_can_fit;
  if (!worthwhile || std::max(down, layers) > UINT16_MAX) return false;

  const int share = channel_share(p.channels, kTexelChannels<T>, tiles, Shape::kBlocksPerSm);
  const int run = p.axes[0].size() % 2 == 0 && is_aligned<2>(p.x) ? 2 : 1;
  ctx.launch({{across * divide_up(p.channels, share), down, layers}, kThreads},
             sample_tiles<K, D, T>, p, share, run);
  return true;
}

template <int K, int D, class T>
void launch_planes(const Cuda& ctx, const Problem<T>& p) {
  const int blocks = divide_up(p.images * p.points, kThreads);
  const int share = channel_share(p.channels, kPlanesAtOnce, blocks, 8);
  ctx.launch({{blocks, divide_up(p.channels, share)}, kThreads}, sample_planes<K, D, T>, p, share);
}

template <int K, int D, int N, class T>
void launch_packs(const Cuda& ctx, const Problem<T>& p) {
  const int packs = p.channels / N;
  const int lanes = !p.channels_last ? 1 : std::min(N > 1 ? packs : divide_up(packs, 4), kWarp);
  const int points = kThreads / lanes;
  ctx.launch({divide_up(p.images * p.points, points), {lanes, points}}, sample_packs<K, D, N, T>,
             p);
}

template <int K, int D, class T>
void sample(const Cuda& ctx, const Problem<T>& p) {
  // Tricubic's 64 taps are rare and slow to compile, so they get the general kernel alone.
  if constexpr (power(K, D) <= 16) {
    constexpr int kPack = 16 / sizeof(T);
    const auto holds_window = [](const Axis& axis) { return axis.size() >= K; };
    if (p.channels_last) {
      if (p.channels % kPack == 0 && is_aligned<kPack>(p.x) && is_aligned<kPack>(p.y)) {
        return launch_packs<K, D, kPack>(ctx, p);
      }
    } else if (p.channels > 1 && std::all_of(p.axes, p.axes + D, holds_window)) {
      if constexpr (K > 1) {
        if (launch_tiles<K, D>(ctx, p)) return;
      }
      return launch_planes<K, D>(ctx, p);
    }
  }
  launch_packs<K, D, 1>(ctx, p);
}

template <class T>
void run(const Cuda& ctx, const Problem<T>& p) {
  specialize(p, [&](auto taps, auto dims) { sample<taps.value, dims.value>(ctx, p); });
}

}  // namespace
}  // namespace grid_sample

template <class T, class Coordinate>
void GridSample::cuda(Cuda ctx, In<T> x, In<Coordinate> grid, Out<T> y) const {
  grid_sample::run(ctx, grid_sample::Problem<T>(*this, x, grid, y));
}

template void GridSample::cuda(Cuda, In<half>, In<half>, Out<half>) const;
template void GridSample::cuda(Cuda, In<float>, In<float>, Out<float>) const;
template void GridSample::cuda(Cuda, In<half>, In<float>, Out<half>) const;
template void GridSample::cuda(Cuda, In<bfloat16>, In<bfloat16>, Out<bfloat16>) const;
template void GridSample::cuda(Cuda, In<bfloat16>, In<float>, Out<bfloat16>) const;

}  // namespace opgraft
