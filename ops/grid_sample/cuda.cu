// Chooses a CUDA kernel and its grid.
#include <algorithm>

#include "direct.cuh"
#include "resident.cuh"
#include "tiled.cuh"

namespace opgraft::grid_sample {
namespace {

// The block size for a kernel of this many threads. Few scattered points are bound by the L1 cache
// of their SM, so they get small blocks, which spread over more SMs.
int block_threads(int64_t threads) {
  const int64_t blocks = int64_t{CudaTuning::kMinBlocksPerSm} * multiprocessors();
  int size = kThreads;
  while (size > CudaTuning::kMinBlockThreads && size * blocks > threads) size /= 2;
  return size;
}

// The channels that one block takes, as a multiple of a texel's. `blocks` is the size of the grid
// before the channels are split.
int channels_per_block(int channels, int64_t blocks, int blocks_per_sm) {
  const int64_t wave = int64_t{blocks_per_sm} * multiprocessors();
  const int64_t for_extra_waves =
      std::min<int64_t>(CudaTuning::kChannelSplitWaves * wave / blocks,
                        channels / CudaTuning::kMinChannelsForExtraWaves);
  const int splits = int(std::max({int64_t{1}, wave / blocks, for_extra_waves}));
  return divide_up(divide_up(channels, splits), kTexelChannels) * kTexelChannels;
}

template <int K, int D, class T>
Interleaved<T> maybe_interleave(const Cuda& ctx, const CudaProblem<T>& p) {
  const int64_t images = p.images;
  // The pre-pass takes about 1 µs even if it copies nothing, and only a grid is likely to scatter.
  if (p.coordinates.kind != CoordinateKind::grid ||
      !may_interleave<int64_t>(power(K, D - 1), p.channels, images * p.pixels, images * p.points)) {
    return {};
  }
  const int groups = divide_up(p.channels, kTexelChannels);
  const Interleaved<T> copy{ctx.scratch<bool>(1),
                            ctx.scratch<Texel<T>>(images * groups * p.pixels)};
  ctx.launch({CudaTuning::kInterleaveBlocksPerSm * multiprocessors(), kThreads, 0,
              kProgrammaticDependentLaunch},
             interleave_if_scattered<D, T>, p, copy, FastDivmod(p.pixels), FastDivmod(groups));
  return copy;
}

template <int K, int D, class T>
bool should_use_tiles(const CudaProblem<T>& p) {
  constexpr int kMaxPoints = 1 << 28;  // Keeps the indices of overhanging tiles within an int.
  const bool is_dense =
      p.pixels <= std::max<int64_t>(CudaTuning::kMaxTiledPixelsPerPoint * p.points, kBoxTexels<T>);
  const bool fills_gpu = p.images * p.y_image_stride >= CudaTuning::kMinTiledOutputs;
  const bool tiles_fit_int = p.points <= kMaxPoints;
  const bool holds_windows =
      std::all_of(p.axes, p.axes + D, [](const Axis& axis) { return axis.size() >= K; });
  return is_dense && fills_gpu && tiles_fit_int && holds_windows &&
         device_attribute(cudaDevAttrComputeCapabilityMajor) >=
             CudaTuning::kMinTiledComputeCapability;
}

// Bilinear sampling has a kernel for each channel count that fits in one texel.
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
bool try_tiles(const Cuda& ctx, const CudaProblem<T>& p) {
  using Policy = TilePolicy<K, D>;
  constexpr int kLoadWidth = kMaxLoadWidth<T>;
  const int load_width =
      p.axes[0].size() % kLoadWidth == 0 && is_aligned<kLoadWidth>(p.x) ? kLoadWidth : 1;
  if (!should_use_tiles<K, D>(p) || (D == 3 && load_width < kLoadWidth)) return false;
  Tiling<D, Policy::kPoints> tiling(p);
  if (!tiling.is_mostly_full()) return false;

  // If a whole plane fits in shared memory, so does every bounding box, however scattered the
  // points are.
  const bool every_box_fits = p.pixels <= CudaTuning::kMaxWholePlaneTexels;
  const int capacity = every_box_fits ? std::max(p.pixels, kBoxTexels<T>) : kBoxTexels<T>;
  const int fitting_blocks = capacity > kBoxTexels<T> ? CudaTuning::kBlocksPerSmWithWholePlane
                                                      : CudaTuning::kBlocksPerSmWithUsualBox;
  const int blocks_per_sm = std::min(Policy::kBlocksPerSm, fitting_blocks);
  tiling.set_channels_per_block(channels_per_block(p.channels, tiling.tiles(), blocks_per_sm));
  const auto copy = every_box_fits ? Interleaved<T>{} : maybe_interleave<K, D>(ctx, p);
  ctx.launch({tiling.blocks(), kThreads, capacity * sizeof(Texel<T>), kProgrammaticDependentLaunch},
             tiles_kernel<K, D, T>(p.channels), p, tiling, load_width, capacity, copy);
  return true;
}

// Whether the grid has the shape of a list of points, which are then likely to scatter.
template <class T>
bool is_list(const Problem<T>& p) {
  return p.points / *std::max_element(p.extents, p.extents + p.dims) <= CudaTuning::kMaxListWidth;
}

template <int K, int D, class T>
bool should_keep_planes_resident(const Problem<T>& p) {
  constexpr int kSectorBytes = 32;
  const int64_t gathered_bytes = int64_t{p.points} * power(K, D - 1) * kSectorBytes;
  if (gathered_bytes < int64_t{sizeof(T)} * p.pixels) return false;
  const int64_t outputs = p.images * p.y_image_stride;
  const bool has_many_planes = p.channels >= CudaTuning::kManyPlanes &&
                               p.points >= CudaTuning::kMinResidentPointsOfManyPlanes;
  if (has_many_planes && (is_list(p) || p.pixels <= CudaTuning::kMaxSmallPlanePixels)) {
    return outputs >= CudaTuning::kMinResidentTapsOfManyPlanes / power(K, D);
  }
  return is_list(p) && p.points >= CudaTuning::kMinResidentPoints &&
         outputs >= CudaTuning::kMinResidentTaps / power(K, D);
}

// Takes the channels per block with the lowest estimated time. More of them share each window, but
// take longer to copy.
template <int K, int D, class T>
bool try_resident_planes(const Cuda& ctx, const CudaProblem<T>& p) {
  constexpr int kMaxPoints = 1 << 30;  // Keeps the indices of an overhanging batch within an int.
  if (!should_keep_planes_resident<K, D>(p) || p.points > kMaxPoints) return false;
  const int sms = multiprocessors();
  const int64_t plane_bytes = int64_t{sizeof(T)} * p.pixels;
  const int room = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) - int{sizeof(uint4)};
  if (plane_bytes > room) return false;
  // With few points, a block has few threads, so several should fit on an SM.
  const int budget =
      p.points < kMaxResidentThreads ? std::min(room, CudaTuning::kSmallResidentBytes) : room;
  const int most = int(std::clamp<int64_t>(budget / plane_bytes, 1,
                                           std::min(p.channels, CudaTuning::kMaxResidentChannels)));

  ResidentGrid best{};
  int64_t least_cycles = INT64_MAX;
  for (int channels = 1; channels <= most; ++channels) {
    const int channel_blocks = divide_up(p.channels, channels);
    const int64_t ranges = int64_t{p.images} * channel_blocks;
    const int points =
        round_up(divide_up(p.points, int(std::max<int64_t>(sms / ranges, 1))), kWarp);
    const int point_blocks = divide_up(p.points, points);
    const int warp_cycles = CudaTuning::kResidentWindowCycles * K * D +
                            CudaTuning::kResidentTapCycles * power(K, D) * channels;
    const int64_t cycles = divide_up(ranges * point_blocks, sms) *
                           (CudaTuning::kResidentStartCycles +
                            channels * plane_bytes / CudaTuning::kResidentBytesPerCycle +
                            int64_t{points / kWarp} * warp_cycles);
    if (cycles >= least_cycles) continue;
    least_cycles = cycles;
    best = {channels, points, channel_blocks, point_blocks};
  }
  ctx.launch({int64_t{p.images} * best.channel_blocks * best.point_blocks,
              std::min(best.points, kMaxResidentThreads),
              best.channels * plane_bytes + sizeof(uint4), kProgrammaticDependentLaunch},
             sample_resident_planes<K, D, T>, p, best);
  return true;
}

template <int K, int D, int Channels, int Points, class T>
void launch_points_per_thread(const Cuda& ctx, const CudaProblem<T>& p) {
  const int threads = divide_up(p.images * p.points, Points);
  const int size = block_threads(threads);
  ctx.launch({divide_up(threads, size), size, 0, kProgrammaticDependentLaunch},
             sample_few_channels<K, D, Channels, Points, T>, p);
}

template <int K, int D, int Channels, class T>
void launch_few_channels(const Cuda& ctx, const CudaProblem<T>& p) {
  if constexpr (power(K, D) <= CudaTuning::kFewChannelsMaxTapsForSeveralPoints) {
    const bool is_sparse = p.pixels / p.points >= CudaTuning::kMinSparsePixelsPerPoint;
    const bool scatters = is_list(p) && p.points >= CudaTuning::kMinResidentPoints;
    if (!is_sparse && !scatters &&
        p.images * p.points >= CudaTuning::kFewChannelsMinPointsPerSm * multiprocessors()) {
      constexpr int kPoints = CudaTuning::kFewChannelsPointsPerThread<Channels>;
      return launch_points_per_thread<K, D, Channels, kPoints>(ctx, p);
    }
  }
  launch_points_per_thread<K, D, Channels, 1>(ctx, p);
}

// For channels-last tensors.
template <int K, int D, int Channels, class T>
bool try_few_channels(const Cuda& ctx, const CudaProblem<T>& p) {
  if constexpr (D == 2 && Channels < kPack<T>) {
    constexpr int kWidth = PixelChannels<T, Channels>::kWidth;
    if (p.channels == Channels && p.axes[0].size() >= K && is_aligned<kWidth>(p.x) &&
        is_aligned<kWidth>(p.y)) {
      launch_few_channels<K, D, Channels>(ctx, p);
      return true;
    }
  }
  return false;
}

// A small call is bound by latency, so no thread should wait for a second round of loads.
bool should_spread(int64_t items, int max_per_sm) {
  return items <= int64_t{max_per_sm} * multiprocessors();
}

// Whether sample_planes should have a thread for each output.
template <class T>
bool should_spread_channels(const Problem<T>& p) {
  const int64_t outputs = p.images * p.y_image_stride;
  if (!is_list(p)) return should_spread(outputs, CudaTuning::kMaxSpreadOutputsPerSm);
  return should_spread(outputs, p.pixels >= CudaTuning::kMinLargePlanePixels
                                    ? CudaTuning::kMaxSpreadListOutputsPerSmInLargePlanes
                                    : CudaTuning::kMaxSpreadListOutputsPerSm);
}

template <int K, int D, class T>
void launch_planes(const Cuda& ctx, const CudaProblem<T>& p) {
  const int points = p.images * p.points;
  if (try_resident_planes<K, D>(ctx, p)) return;
  if (p.channels == 1) return launch_few_channels<K, D, 1>(ctx, p);
  if constexpr (CudaTuning::kUsesTiles<K, D, T>) {
    if (try_tiles<K, D>(ctx, p)) return;
  }
  const Interleaved<T> copy = maybe_interleave<K, D>(ctx, p);
  const bool spreads =
      should_spread_channels(p) && copy.texels == nullptr && p.channels <= UINT16_MAX;
  const int block_channels = spreads ? 1
                                     : channels_per_block(p.channels, divide_up(points, kThreads),
                                                          CudaTuning::kPlanesBlocksPerSm);
  const int splits = divide_up(p.channels, block_channels);
  const int size = block_threads(int64_t{points} * splits);
  ctx.launch({{divide_up(points, size), splits}, size, 0, kProgrammaticDependentLaunch},
             sample_planes<K, D, T>, p, block_channels, copy);
}

template <int K, int D, int N, bool kVectorized, class T>
void launch_packs(const Cuda& ctx, const CudaProblem<T>& p) {
  const int packs = divide_up(p.channels, N);
  const int threads_per_point = N == 1 ? divide_up(packs, CudaTuning::kScalarsPerThread)
                                       : std::max(std::min(packs, CudaTuning::kMinThreadsPerPoint),
                                                  packs / CudaTuning::kPacksPerThread);
  const int lanes =
      !p.channels_last ? 1
      : should_spread(int64_t{p.images} * p.points * packs, CudaTuning::kMaxSpreadPacksPerSm)
          ? std::min(packs, kThreads)
          : std::min(threads_per_point, kWarp);
  const int points = std::max(block_threads(int64_t{p.images} * p.points * lanes) / lanes, 1);
  ctx.launch(
      {divide_up(p.images * p.points, points), {lanes, points}, 0, kProgrammaticDependentLaunch},
      sample_packs<K, D, N, kVectorized, T>, p);
}

template <int K, int D, class T>
void launch(const Cuda& ctx, const CudaProblem<T>& p) {
  if constexpr (power(K, D) <= CudaTuning::kMaxSpecializedTaps) {
    if (p.channels_last) {
      if (is_pack_aligned(p.x, p.channels) && is_pack_aligned(p.y, p.channels)) {
        return launch_packs<K, D, kPack<T>, true>(ctx, p);
      }
      if (try_few_channels<K, D, 2>(ctx, p) || try_few_channels<K, D, 3>(ctx, p) ||
          try_few_channels<K, D, 4>(ctx, p)) {
        return;
      }
      // Load several channels of a pixel together. Otherwise, with scattered points, its cache line
      // would be evicted between the loads.
      return launch_packs<K, D, kTexelChannels, false>(ctx, p);
    }
    if (p.axes[0].size() >= K) return launch_planes<K, D>(ctx, p);
  }
  launch_packs<K, D, 1, true>(ctx, p);
}

}  // namespace

template <class T>
void sample(const Cuda& ctx, const Problem<T>& p) {
  specialize(p,
             [&](auto taps, auto dims) { launch<taps.value, dims.value>(ctx, CudaProblem<T>(p)); });
}

template void sample(const Cuda&, const Problem<float>&);
template void sample(const Cuda&, const Problem<half>&);
template void sample(const Cuda&, const Problem<bfloat16>&);

}  // namespace opgraft::grid_sample
