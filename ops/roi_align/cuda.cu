// The CUDA kernel. It reads channels-last maps: a block takes a cache line of channels for up to 64
// bins of one box, whose samples then share their pixels in the L1 cache.
#include <algorithm>
#include <opgraft/transpose.cuh>

#include "problem.h"

namespace opgraft::roi {
namespace {

constexpr int kLanes = 8;
constexpr int kMostBins = 64;

struct Tiling {
  Divisor lines;  // Of channels.
  Divisor tiles;  // Of bins.
  Divisor bins;   // In a tile.
  Divisor columns;
};

template <class T, Mode kMode>
__global__ void __launch_bounds__(kLanes* kMostBins, 2)
    align_lines(const __grid_constant__ Problem<T> p, const __grid_constant__ Tiling tiling) {
  constexpr int kChannels = kLanes * kPack<T>;
  __shared__ T staged[kChannels * (kMostBins + 1)];
  __shared__ Region shared_region;
  int box = blockIdx.x;
  const int first_channel = tiling.lines.pop(box) * kChannels;
  const int first_bin = tiling.tiles.pop(box) * tiling.bins;
  if (threadIdx.x == 0 && threadIdx.y == 0) shared_region = p.region(box);
  wait_for_earlier_kernel();
  __syncthreads();

  const int pitch = tiling.bins | 1;  // Odd, so that a warp's stores spread over the banks.
  const int channel = first_channel + threadIdx.x * kPack<T>;
  const int bin = first_bin + threadIdx.y;
  if (channel < p.channels && bin < p.bins()) {
    const Region region = shared_region;
    const Map<T>& map = p.maps[region.level];
    const T* x = map.data + int64_t{region.image} * map.pixels() * p.channels + channel;
    const int pixel_bytes = p.channels * sizeof(T);
    const auto load = [&](int pixel, float* values) {
      const char* from = reinterpret_cast<const char*>(x) + int64_t{pixel} * pixel_bytes;
      const auto wide = widen<T>(__ldca(reinterpret_cast<const uint4*>(from)));
      for (int c = 0; c < kPack<T>; ++c) values[c] = wide[c];
    };
    int row = bin;
    const int column = tiling.columns.pop(row);
    Values<kPack<T>> results;
    p.template pool<kMode, kPack<T>>(region, row, column, load, results.items);
    if (p.y_channels_last) {
      store_pack(&p.y_at(box, channel, bin), results);
    } else {
      for (int c = 0; c < kPack<T>; ++c)
        staged[(threadIdx.x * kPack<T> + c) * pitch + threadIdx.y] = results[c];
    }
  }
  if (p.y_channels_last) return;
  __syncthreads();

  // Now consecutive threads take consecutive bins.
  int plane = threadIdx.y * kLanes + threadIdx.x;
  const int place = tiling.bins.pop(plane);
  if (first_bin + place >= p.bins()) return;
  T* y = &p.y_at(box, first_channel + plane, first_bin + place);
  const T* from = staged + plane * pitch + place;
  const int left = p.channels - first_channel - plane;
  const int bins = p.bins();
#pragma unroll
  for (int turn = 0; turn < kPack<T>; ++turn) {
    const T value = from[turn * kLanes * pitch];
    T* to = advance(y, turn * kLanes * bins);
    if (turn * kLanes < left) *to = value;
  }
}

template <class T>
__global__ void __launch_bounds__(Interleaving<T>::kThreads) interleave(Interleaving<T> copy) {
  let_next_kernel_start();
  copy.copy_tile(blockIdx.x);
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
  if (!suits_lines(p)) return align_generally(ctx, p);
  bool has_copied = false;
  for (int level = 0; level < p.levels && !p.x_channels_last; ++level) {
    Map<T>& map = p.maps[level];
    T* to = ctx.scratch<T>(int64_t{p.images} * p.channels * map.pixels());
    const Interleaving<T> copy{map.data, to, p.images, p.channels, map.pixels()};
    ctx.launch({copy.tiles(), Interleaving<T>::kThreads}, interleave<T>, copy);
    has_copied = has_copied || copy.tiles() > 0;
    map.data = to;
  }
  const int tiles = divide_up(p.bins(), kMostBins);
  const Tiling tiling{divide_up(p.channels, kLanes * kPack<T>), tiles, divide_up(p.bins(), tiles),
                      p.columns};
  with_mode(p.mode, [&](auto mode) {
    ctx.launch({int64_t{p.boxes} * tiles * tiling.lines, {kLanes, int{tiling.bins}}, 0, has_copied},
               align_lines<T, decltype(mode)::value>, p, tiling);
  });
}

template void align(const Cuda&, Problem<float>);
template void align(const Cuda&, Problem<half>);
template void align(const Cuda&, Problem<bfloat16>);

}  // namespace opgraft::roi
