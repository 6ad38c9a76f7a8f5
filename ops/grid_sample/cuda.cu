// Chooses a CUDA kernel and its grid.
#include <algorithm>

#include "direct.cuh"
#include "tiled.cuh"

namespace opgraft {
namespace grid_sample {
namespace {

// Channels per block. More of them spread the cost of finding the windows, so they are split only
// to fill the GPU and, while they are many, to add a second wave that evens out the first.
int channel_share(int channels, int64_t blocks, int blocks_per_sm) {
  constexpr int kMany = 16;
  const int64_t room = int64_t{blocks_per_sm} * multiprocessors();
  const int64_t in_two_waves = std::min<int64_t>(2 * room / blocks, channels / kMany);
  const int shares = int(std::max({int64_t{1}, room / blocks, in_two_waves}));
  return divide_up(divide_up(channels, shares), kTexelChannels) * kTexelChannels;
}

template <int K, int D, class T>
Interleaved<T> maybe_interleave(const Cuda& ctx, const Problem<T>& p) {
  const int64_t images = p.images;
  if (!may_interleave<int64_t>(power(K, D - 1), p.channels, images * p.pixels, images * p.points)) {
    return {};
  }
  const int groups = divide_up(p.channels, kTexelChannels);
  const Interleaved<T> copy{ctx.scratch<bool>(1),
                            ctx.scratch<Texel<T>>(images * groups * p.pixels)};
  ctx.launch({2 * multiprocessors(), kThreads}, interleave_if_scattered<D, T>, p, copy,
             FastDivmod(p.pixels), FastDivmod(groups));
  return copy;
}

// Launches a kernel whose last parameter is `copy`. Starting early hides half of what the probe
// costs a smooth grid.
template <class T, class... Parameters, class... Arguments>
void launch_after(const Cuda& ctx, const Interleaved<T>& copy, Extent3 blocks, size_t shared_bytes,
                  void (*kernel)(Parameters...), Arguments... arguments) {
  ctx.launch({blocks, kThreads, shared_bytes, /*starts_early=*/copy.texels != nullptr}, kernel,
             arguments..., copy);
}

template <int K, int D, class T>
bool suits_tiles(const Problem<T>& p) {
  const bool is_dense = p.pixels <= std::max<int64_t>(int64_t{3} * p.points, kBoxTexels<T>);
  const bool fills_gpu = p.images * p.y_image_stride >= 1 << 19;
  const bool tiles_fit_int = p.points <= 1 << 28;
  const bool holds_windows =
      std::all_of(p.axes, p.axes + D, [](const Axis& axis) { return axis.size() >= K; });
  // Turing's shared memory holds a single box, which leaves nothing to overlap its staging.
  return is_dense && fills_gpu && tiles_fit_int && holds_windows &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) >= 8;
}

template <int K, int D, class T>
auto tiles_kernel([[maybe_unused]] int channels) {
  if constexpr (K == 2) {
    if (channels == 2) return sample_tiles<K, D, 2, T>;
    if (channels == 3) return sample_tiles<K, D, 3, T>;
    if (channels == 4) return sample_tiles<K, D, 4, T>;
  }
  return sample_tiles<K, D, 0, T>;
}

template <int K, int D, class T>
bool try_tiles(const Cuda& ctx, const Problem<T>& p) {
  using Policy = TilePolicy<K, D>;
  constexpr int kRun = kLongestRun<T>;
  const int run = p.axes[0].size() % kRun == 0 && is_aligned<kRun>(p.x) ? kRun : 1;
  if (!suits_tiles<K, D>(p) || (D == 3 && run < kRun)) return false;
  Tiling<D, Policy::kPoints> tiling(p);
  if (!tiling.is_mostly_full()) return false;

  // If a whole plane can be staged, every box fits, however the points are scattered.
  const bool every_box_fits = p.pixels <= kMostBoxTexels;
  const int capacity = every_box_fits ? std::max(p.pixels, kBoxTexels<T>) : kBoxTexels<T>;
  const int blocks_per_sm = std::min(Policy::kBlocksPerSm, capacity > kBoxTexels<T> ? 3 : 4);
  tiling.share_channels(channel_share(p.channels, tiling.tiles(), blocks_per_sm));
  launch_after(ctx, every_box_fits ? Interleaved<T>{} : maybe_interleave<K, D>(ctx, p),
               tiling.blocks(), capacity * sizeof(Texel<T>), tiles_kernel<K, D, T>(p.channels), p,
               tiling, run, capacity);
  return true;
}

template <int K, int D, class T>
void launch_planes(const Cuda& ctx, const Problem<T>& p) {
  const int points = p.images * p.points;
  if (p.channels == 1) {
    constexpr int kPoints = power(K, D) <= 4 ? 3 : 1;  // About a dozen loads in flight.
    return ctx.launch({divide_up(points, kPoints * kThreads), kThreads},
                      sample_one_plane<K, D, kPoints, T>, p, FastDivmod(p.points));
  }
  if constexpr (TilePolicy<K, D>::template kPays<T>) {
    if (try_tiles<K, D>(ctx, p)) return;
  }
  const int blocks = divide_up(points, kThreads);
  const int share = channel_share(p.channels, blocks, /*blocks_per_sm=*/6);
  launch_after(ctx, maybe_interleave<K, D>(ctx, p), {blocks, divide_up(p.channels, share)}, 0,
               sample_planes<K, D, T>, p, FastDivmod(p.points), share);
}

// The threads of a point read at least a sector at a time, and each has two turns if it can.
template <int K, int D, int N, bool kWhole, class T>
void launch_packs(const Cuda& ctx, const Problem<T>& p) {
  const int packs = divide_up(p.channels, N);
  const int sharers = N == 1 ? divide_up(packs, 4) : std::max(std::min(packs, 2), packs / 2);
  const int lanes = p.channels_last ? std::min(sharers, kWarp) : 1;
  const int points = kThreads / lanes;
  ctx.launch({divide_up(p.images * p.points, points), {lanes, points}},
             sample_packs<K, D, N, kWhole, T>, p, FastDivmod(p.points));
}

template <int K, int D, class T>
void sample(const Cuda& ctx, const Problem<T>& p) {
  // Tricubic's 64 taps are rare and slow to compile, so they get the general kernel alone.
  if constexpr (power(K, D) <= 16) {
    if (p.channels_last) {
      if (is_pack_aligned(p.x, p.channels) && is_pack_aligned(p.y, p.channels)) {
        return launch_packs<K, D, kPack<T>, true>(ctx, p);
      }
      // A pixel's channels are loaded together, or scattered points would evict it in between.
      return launch_packs<K, D, kTexelChannels, false>(ctx, p);
    }
    if (p.axes[0].size() >= K) return launch_planes<K, D>(ctx, p);
  }
  launch_packs<K, D, 1, true>(ctx, p);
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

template void GridSample::cuda(Cuda, In<float>, In<float>, Out<float>) const;
template void GridSample::cuda(Cuda, In<half>, In<half>, Out<half>) const;
template void GridSample::cuda(Cuda, In<half>, In<float>, Out<half>) const;
template void GridSample::cuda(Cuda, In<bfloat16>, In<bfloat16>, Out<bfloat16>) const;
template void GridSample::cuda(Cuda, In<bfloat16>, In<float>, Out<bfloat16>) const;

}  // namespace opgraft
