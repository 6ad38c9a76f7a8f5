// The CUDA kernels. The main one reads channels-last maps: a block takes a cache line of channels
// for up to 32 bins of one box, whose samples then share their pixels in the L1 cache.
#include <algorithm>
#include <opgraft/transpose.cuh>

#include "problem.h"

namespace opgraft::roi {
namespace {

constexpr int kLanes = 8;
constexpr int kMostBins = 32;

template <class T>
constexpr int kLine = kLanes * kPack<T>;

template <Mode kMode>
using ModeConstant = std::integral_constant<Mode, kMode>;

template <class Body>
void with_mode(Mode mode, const Body& body) {
  if (mode == Mode::avg) return body(ModeConstant<Mode::avg>{});
  if (mode == Mode::max) return body(ModeConstant<Mode::max>{});
  body(ModeConstant<Mode::max_onnx>{});
}

struct Tiling {
  int channels;      // That a block takes.
  FastDivmod parts;  // Of the channels.
  FastDivmod tiles;  // Of the bins.
  FastDivmod bins;   // In a tile.
  FastDivmod columns;
};

// A thread takes a pack of each of `Lines` cache lines at once, which share its arithmetic.
template <class T, Mode kMode, int Lines>
__global__ void __launch_bounds__(kLanes* kMostBins, Lines == 1 ? 4 : 3)
    align_lines(const __grid_constant__ Problem<T> p, const __grid_constant__ Tiling tiling) {
  constexpr int kPitch = kMostBins + 1;  // Odd, so that a warp's stores spread over the banks.
  __shared__ T staged[2][Lines * kLine<T> * kPitch];
  __shared__ Region shared_region;
  int box = blockIdx.x;
  const int begin = tiling.parts.divmod(box) * tiling.channels;
  const int end = ::min(begin + tiling.channels, p.channels);
  const int first_bin = tiling.tiles.divmod(box) * tiling.bins;
  if (threadIdx.x == 0 && threadIdx.y == 0) shared_region = p.region(box);
  const int bins = p.bins();
  const int bin = first_bin + threadIdx.y;
  int row = bin;
  const int column = tiling.columns.divmod(row);
  // To write planes, consecutive threads take consecutive bins.
  int plane = threadIdx.y * kLanes + threadIdx.x;
  const int place = tiling.bins.divmod(plane);
  pdl_wait();
  __syncthreads();

  const Region& region = shared_region;
  const Map<T>& map = p.maps[region.level];
  const T* image = map.data + int64_t{region.image} * map.pixels() * p.channels;
  for (int first = begin, buffer = 0; first < end; first += Lines * kLine<T>, buffer ^= 1) {
    const int channel = first + threadIdx.x * kPack<T>;
    if (channel < end && bin < bins) {
      const auto load = [&](int pixel, float* values) {
        const T* from = advance_bytes(image + channel, pixel, p.channels * sizeof(T));
        for (int line = 0; line < Lines; ++line) {
          const auto wide = widen<T>(__ldca(reinterpret_cast<const uint4*>(from) + line * kLanes));
          for (int c = 0; c < kPack<T>; ++c) values[line * kPack<T> + c] = wide[c];
        }
      };
      float results[Lines * kPack<T>];
      p.template pool<kMode, Lines * kPack<T>>(region, row, column, load, results);
#pragma unroll
      for (int line = 0; line < Lines; ++line) {
        Values<kPack<T>> pack;
        for (int c = 0; c < kPack<T>; ++c) pack[c] = results[line * kPack<T> + c];
        T* to = staged[buffer] + (line * kLine<T> + threadIdx.x * kPack<T>)*kPitch + threadIdx.y;
        if (p.y_channels_last) {
          store_pack(&p.y_at(box, channel + line * kLine<T>, bin), pack);
        } else {
          for (int c = 0; c < kPack<T>; ++c) to[c * kPitch] = pack[c];
        }
      }
    }
    if (p.y_channels_last) continue;
    __syncthreads();
    if (first_bin + place >= bins) continue;
    T* y = p.y + (int64_t{box} * p.channels + first + plane) * bins + first_bin + place;
#pragma unroll
    for (int turn = 0; turn < Lines * kPack<T>; ++turn) {
      const T value = staged[buffer][(plane + turn * kLanes) * kPitch + place];
      T* to = advance_bytes(y, turn, kLanes * bins * sizeof(T));
      if (Lines > 1 || first + plane + turn * kLanes < end) *to = value;
    }
  }
}

template <int Lines, class T>
void launch(const Cuda& ctx, const Problem<T>& p, bool starts_early) {
  const int tiles = divide_up(p.bins(), kMostBins);
  // More channels in a block spread the cost of its region, as long as enough blocks are left.
  const int64_t enough = divide_up(int64_t{12} * multiprocessors(), p.boxes) / tiles;
  const int parts = int(std::max<int64_t>(enough, 1));
  const int channels = round_up(divide_up(p.channels, parts), Lines * kLine<T>);
  const Tiling tiling{channels, divide_up(p.channels, channels), tiles, divide_up(p.bins(), tiles),
                      p.columns};
  with_mode(p.mode, [&](auto mode) {
    ctx.launch(
        {int64_t{p.boxes} * tiles * tiling.parts, {kLanes, int{tiling.bins}}, 0, starts_early},
        align_lines<T, decltype(mode)::value, Lines>, p, tiling);
  });
}

template <class T>
__global__ void __launch_bounds__(ChannelsLastCopy<T>::kThreads)
    interleave(ChannelsLastCopy<T> copy) {
  pdl_launch_dependents();
  copy.copy_tile(blockIdx.x);
}

constexpr int kGeneralThreads = 128;
constexpr int kGeneralChannels = 2;  // Few boxes come here, and need many threads to hide latency.

template <class T, Mode kMode>
__global__ void __launch_bounds__(kGeneralThreads)
    align_generally(const __grid_constant__ Problem<T> p, FastDivmod blocks_per_box,
                    FastDivmod rows, FastDivmod columns) {
  int box = blockIdx.x;
  int part = blocks_per_box.divmod(box) * kGeneralThreads + threadIdx.x;
  const int column = columns.divmod(part);
  const int row = rows.divmod(part);
  const int first = part * kGeneralChannels;
  if (first < p.channels)
    p.template pool_channels<kMode, kGeneralChannels>(box, first, row, column);
}

template <class T>
void launch_generally(const Cuda& ctx, const Problem<T>& p) {
  const int per_box =
      divide_up(divide_up(p.channels, kGeneralChannels) * p.bins(), kGeneralThreads);
  with_mode(p.mode, [&](auto mode) {
    ctx.launch({int64_t{p.boxes} * per_box, kGeneralThreads},
               align_generally<T, decltype(mode)::value>, p, per_box, p.rows, p.columns);
  });
}

template <class T>
bool suits_lines(const Problem<T>& p) {
  const auto is_aligned = [](const Map<T>& map) { return misalignment(map.data) == 0; };
  if (p.channels % kPack<T> != 0 || p.channels > 1 << 28) return false;
  if (!p.x_channels_last) return p.interleaves();
  return misalignment(p.y) == 0 && std::all_of(p.maps, p.maps + p.levels, is_aligned);
}

}  // namespace

template <class T>
void align(const Cuda& ctx, Problem<T> p) {
  if (!suits_lines(p)) return launch_generally(ctx, p);
  bool has_copied = false;
  for (int level = 0; level < p.levels && !p.x_channels_last; ++level) {
    Map<T>& map = p.maps[level];
    T* to = ctx.scratch<T>(int64_t{p.images} * p.channels * map.pixels());
    const ChannelsLastCopy<T> copy{map.data, to, p.images, p.channels, map.pixels()};
    ctx.launch({copy.tiles(), ChannelsLastCopy<T>::kThreads}, interleave<T>, copy);
    has_copied = has_copied || copy.tiles() > 0;
    map.data = to;
  }
  if (p.channels % (2 * kLine<T>) == 0) return launch<2>(ctx, p, has_copied);
  launch<1>(ctx, p, has_copied);
}

template void align(const Cuda&, Problem<float>);
template void align(const Cuda&, Problem<half>);
template void align(const Cuda&, Problem<bfloat16>);

}  // namespace opgraft::roi
