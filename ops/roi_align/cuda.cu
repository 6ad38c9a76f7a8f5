// The CUDA kernels. The main one reads channels-last maps. A block takes several bins of one box,
// whose samples reuse pixels in the L1 cache, and reads whole cache lines of channels.
#include <algorithm>
#include <opgraft/transpose.cuh>

#include "separable.cuh"

namespace opgraft::roi {
namespace {

constexpr int kLanes = CudaTuning::kLanesPerBin;
constexpr int kMaxBins = CudaTuning::kMaxBinsPerBlock;
constexpr int kMaxChannels = 1 << 28;  // Keeps a pixel's size in bytes within an int.

// The channels in a cache line.
template <class T>
constexpr int kLineChannels = kLanes * kPack<T>;

template <Mode kMode>
using ModeConstant = std::integral_constant<Mode, kMode>;

template <class Body>
void with_mode(Mode mode, const Body& body) {
  if (mode == Mode::avg) return body(ModeConstant<Mode::avg>{});
  if (mode == Mode::max) return body(ModeConstant<Mode::max>{});
  body(ModeConstant<Mode::max_onnx>{});
}

struct Tiling {
  int channels;      // Per block.
  FastDivmod parts;  // The number of blocks along the channels.
  FastDivmod tiles;  // The number of blocks along the bins.
  FastDivmod bins;   // Per block.
  FastDivmod columns;
  bool follows_copy;  // If so, the boxes are ready before the previous kernel ends.
};

// One pack from each of `Lines` consecutive cache lines.
template <class T, int Lines>
struct PixelPacks {
  uint4 packs[Lines];

  PixelPacks() = default;
  __device__ explicit PixelPacks(const T* first) {
    for (int line = 0; line < Lines; ++line) {
      packs[line] = __ldca(reinterpret_cast<const uint4*>(first) + line * kLanes);
    }
  }

  __device__ Values<Lines * kPack<T>> widened() const {
    Values<Lines * kPack<T>> values;
    for (int line = 0; line < Lines; ++line) {
      const auto wide = widen<T>(packs[line]);
      for (int c = 0; c < kPack<T>; ++c) values[line * kPack<T> + c] = wide[c];
    }
    return values;
  }
};

// A thread takes one pack from each of `Lines` cache lines of a pixel, and computes a sample's
// position and weights once for all of them.
template <class T, Mode kMode, int Lines, bool kSeparable = false>
__global__ void __launch_bounds__(kLanes* kMaxBins, Lines == 1 ? CudaTuning::kBlocksPerSm
                                                               : CudaTuning::kWideBlocksPerSm)
    align_channels_last(const __grid_constant__ Problem<T> p,
                        const __grid_constant__ Tiling tiling) {
  constexpr int kPitch = kMaxBins + 1;  // Odd, to avoid bank conflicts.
  __shared__ T staged[2][Lines * kLineChannels<T> * kPitch];
  __shared__ Region shared_region;
  __shared__ TapList lists[kSeparable ? kMaxBins : 1][2];  // Each bin's rows and columns.
  int box = blockIdx.x;
  const int begin = tiling.parts.divmod(box) * tiling.channels;
  const int end = ::min(begin + tiling.channels, p.channels);
  const int first_bin = tiling.tiles.divmod(box) * tiling.bins;
  if (!tiling.follows_copy) pdl_wait();
  const int thread = threadIdx.y * kLanes + threadIdx.x;
  bool fits = kSeparable;
  if (thread < (fits ? 2 * tiling.bins : 1)) {
    const Region own = p.region(box);
    if (thread == 0) shared_region = own;
    int listed_row = first_bin + thread / 2;
    const int listed_column = tiling.columns.divmod(listed_row);
    const bool is_row = thread % 2 == 0;
    fits = fits &&
           lists[thread / 2][thread % 2].fill(p, own, is_row, is_row ? listed_row : listed_column);
  }
  const int bins = p.bins();
  const int bin = first_bin + threadIdx.y;
  int row = bin;
  const int column = tiling.columns.divmod(row);
  // A contiguous output is transposed through shared memory. Consecutive threads then write
  // consecutive bins, so that the stores coalesce.
  int plane = thread;
  const int output_bin = tiling.bins.divmod(plane);
  pdl_wait();
  pdl_launch_dependents();
  const bool is_listed = __syncthreads_and(fits) != 0 && kSeparable;

  const Region& region = shared_region;
  const Map<T>& map = p.maps[region.level];
  const T* image = map.data + int64_t{region.image} * map.pixels() * p.channels;
  for (int first = begin, buffer = 0; first < end; first += Lines * kLineChannels<T>, buffer ^= 1) {
    const int channel = first + threadIdx.x * kPack<T>;
    if (channel < end && bin < bins) {
      constexpr int kCount = Lines * kPack<T>;
      const auto load = [&](int pixel) {
        return PixelPacks<T, Lines>(advance_bytes(image + channel, pixel, p.channels * sizeof(T)));
      };
      Values<kCount> results;
      if (is_listed) {
        results =
            separable_mean<kCount, 1>(region, lists[threadIdx.y][0], lists[threadIdx.y][1], load,
                                      [](const auto& packs) { return packs.widened(); });
      } else {
        const auto load_floats = [&](int pixel, float* values) {
          const Values<kCount> wide = load(pixel).widened();
          for (int c = 0; c < kCount; ++c) values[c] = wide[c];
        };
        p.template pool<kMode, kCount>(region, row, column, load_floats, results.items);
      }
#pragma unroll
      for (int line = 0; line < Lines; ++line) {
        Values<kPack<T>> pack;
        for (int c = 0; c < kPack<T>; ++c) pack[c] = results[line * kPack<T> + c];
        T* to = staged[buffer] + (line * kLineChannels<T> + threadIdx.x * kPack<T>)*kPitch +
                threadIdx.y;
        if (p.y_channels_last) {
          store_pack(&p.y_at(box, channel + line * kLineChannels<T>, bin), pack);
        } else {
          for (int c = 0; c < kPack<T>; ++c) to[c * kPitch] = pack[c];
        }
      }
    }
    if (p.y_channels_last) continue;
    __syncthreads();
    if (first_bin + output_bin >= bins) continue;
    T* y = p.y + (int64_t{box} * p.channels + first + plane) * bins + first_bin + output_bin;
#pragma unroll
    for (int i = 0; i < Lines * kPack<T>; ++i) {
      const T value = staged[buffer][(plane + i * kLanes) * kPitch + output_bin];
      T* to = advance_bytes(y, i, kLanes * bins * sizeof(T));
      if (Lines > 1 || first + plane + i * kLanes < end) *to = value;
    }
  }
}

template <int Lines, class T>
void launch(const Cuda& ctx, const Problem<T>& p, bool follows_copy) {
  const int tiles = divide_up(p.bins(), kMaxBins);
  const int64_t blocks_per_sm = p.sampling_ratio > 0 ? CudaTuning::kTargetBlocksPerSm
                                                     : CudaTuning::kAdaptiveTargetBlocksPerSm;
  const int64_t wanted_parts = divide_up(blocks_per_sm * multiprocessors(), p.boxes) / tiles;
  const int parts = int(std::max<int64_t>(wanted_parts, 1));
  const int channels = round_up(divide_up(p.channels, parts), Lines * kLineChannels<T>);
  const Tiling tiling{channels,  divide_up(p.channels, channels),
                      tiles,     divide_up(p.bins(), tiles),
                      p.columns, follows_copy};
  const bool is_separable =
      p.is_separable() && p.sampling_ratio != 1;  // One sample shares nothing.
  with_mode(p.mode, [&](auto mode) {
    ctx.launch({int64_t{p.boxes} * tiles * tiling.parts,
                {kLanes, int{tiling.bins}},
                0,
                kProgrammaticDependentLaunch},
               is_separable ? align_channels_last<T, Mode::avg, Lines, true>
                            : align_channels_last<T, decltype(mode)::value, Lines>,
               p, tiling);
  });
}

template <class T>
__global__ void __launch_bounds__(ChannelsLastCopy<T>::kThreads)
    transpose_to_channels_last(ChannelsLastCopy<T> copy) {
  pdl_launch_dependents();
  copy.copy_tile(blockIdx.x);
}

constexpr int kGenericThreads = CudaTuning::kGenericThreads;

// For any layout and size. A thread computes a few channels of one bin.
template <class T, Mode kMode, int kChannels>
__global__ void __launch_bounds__(kGenericThreads)
    align_generic(const __grid_constant__ Problem<T> p, FastDivmod blocks_per_box, FastDivmod rows,
                  FastDivmod columns) {
  int box = blockIdx.x;
  int part = blocks_per_box.divmod(box) * kGenericThreads + threadIdx.x;
  const int column = columns.divmod(part);
  const int row = rows.divmod(part);
  const int first = part * kChannels;
  pdl_wait();
  pdl_launch_dependents();
  if (first < p.channels) p.template pool_channels<kMode, kChannels>(box, first, row, column);
}

template <class T>
int64_t outputs_per_sm(const Problem<T>& p) {
  return int64_t{p.boxes} * p.channels * p.bins() / multiprocessors();
}

// Cuts `total` into as few equal parts of at most `max_size` as possible, and returns their size.
int even_part_size(int total, int max_size) { return divide_up(total, divide_up(total, max_size)); }

template <int kChannels, class T>
void launch_separable(const Cuda& ctx, const Problem<T>& p) {
  const int runs = divide_up(p.channels, kChannels);
  const int64_t blocks_per_sm = p.sampling_ratio > 0
                                    ? CudaTuning::kSeparableTargetBlocksPerSm
                                    : CudaTuning::kAdaptiveSeparableTargetBlocksPerSm;
  const int64_t threads = blocks_per_sm * multiprocessors() * kSeparableThreads;
  const int64_t per_thread = int64_t{p.boxes} * runs * p.bins() / threads;
  const int items =
      kSeparableThreads * int(std::clamp<int64_t>(per_thread, 1, CudaTuning::kMaxBinsPerThread));
  SeparableTiling tiling;
  tiling.columns = even_part_size(p.columns, kMaxTileSide);
  tiling.rows = even_part_size(p.rows, std::min(items / tiling.columns, kMaxTileSide));
  tiling.runs = even_part_size(runs, items / (tiling.rows * tiling.columns));
  tiling.across = divide_up(p.columns, tiling.columns);
  tiling.down = divide_up(p.rows, tiling.rows);
  tiling.parts = divide_up(runs, tiling.runs);
  ctx.launch({int64_t{p.boxes} * tiling.across * tiling.down * tiling.parts, kSeparableThreads, 0,
              kProgrammaticDependentLaunch},
             align_separable<T, kChannels>, p, tiling);
}

template <Mode kMode, int kChannels, class T>
void launch_generic(const Cuda& ctx, const Problem<T>& p) {
  if constexpr (kMode == Mode::avg) {
    const bool repays_lists =
        p.sampling_ratio <= 0 || outputs_per_sm(p) >= CudaTuning::kMinSeparableOutputsPerSm;
    if (p.is_separable() && p.channels <= kMaxChannels && repays_lists)
      return launch_separable<kChannels>(ctx, p);
  }
  const int per_box = divide_up(divide_up(p.channels, kChannels) * p.bins(), kGenericThreads);
  ctx.launch({int64_t{p.boxes} * per_box, kGenericThreads, 0, kProgrammaticDependentLaunch},
             align_generic<T, kMode, kChannels>, p, per_box, p.rows, p.columns);
}

// The channels of a thread share the arithmetic of a sample, but a small call needs the threads.
template <class T>
void choose_generic(const Cuda& ctx, const Problem<T>& p) {
  if (p.mode == Mode::avg && (p.channels == 1 || outputs_per_sm(p) <= CudaTuning::kSmallCall)) {
    return launch_generic<Mode::avg, 1>(ctx, p);
  }
  if (p.mode == Mode::avg && p.channels != 2 && p.channels != 4 &&
      (p.channels == 3 || outputs_per_sm(p) >= CudaTuning::kLargeCall)) {
    return launch_generic<Mode::avg, 3>(ctx, p);
  }
  with_mode(p.mode, [&](auto mode) { launch_generic<decltype(mode)::value, 2>(ctx, p); });
}

template <class T>
bool can_read_channels_last(const Problem<T>& p) {
  const auto is_aligned = [](const Map<T>& map) { return misalignment(map.data) == 0; };
  if (p.channels % kPack<T> != 0 || p.channels > kMaxChannels) return false;
  if (!p.x_channels_last) {
    return outputs_per_sm(p) > CudaTuning::kSmallCall &&
           p.copies_to_channels_last(CudaTuning::kMaxPixelsPerBinToCopy);
  }
  return misalignment(p.y) == 0 && std::all_of(p.maps, p.maps + p.levels, is_aligned);
}

}  // namespace

template <class T>
void align(const Cuda& ctx, Problem<T> p) {
  if (!can_read_channels_last(p)) return choose_generic(ctx, p);
  bool has_copied = false;
  for (int level = 0; level < p.levels && !p.x_channels_last; ++level) {
    Map<T>& map = p.maps[level];
    T* to = ctx.scratch<T>(int64_t{p.images} * p.channels * map.pixels());
    const ChannelsLastCopy<T> copy{map.data, to, p.images, p.channels, map.pixels()};
    ctx.launch({copy.tiles(), ChannelsLastCopy<T>::kThreads}, transpose_to_channels_last<T>, copy);
    has_copied = has_copied || copy.tiles() > 0;
    map.data = to;
  }
  constexpr int kWideLines = CudaTuning::kWideLines;
  if (p.channels % (kWideLines * kLineChannels<T>) == 0)
    return launch<kWideLines>(ctx, p, has_copied);
  launch<1>(ctx, p, has_copied);
}

template void align(const Cuda&, Problem<float>);
template void align(const Cuda&, Problem<half>);
template void align(const Cuda&, Problem<bfloat16>);

}  // namespace opgraft::roi
