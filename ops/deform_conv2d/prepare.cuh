// The kernel that runs before the GEMM. It copies x to channels-last, and reorders the weights into
// tensor-core fragments.
#pragma once

#include <opgraft/transpose.cuh>

#include "problem.h"

namespace opgraft::deform {

// One step of the GEMM's main loop covers one filter tap and this many tiles of input channels, or
// fewer at the end.
inline constexpr int kStepTiles = CudaTuning::kStepTiles;

// The packs of channels that one step of register_gemm.cuh covers.
inline constexpr int kSlicePacks = 4;

// The weights as [group, 16 outputs, step, tile of channels, lane], padded with zeros. For
// register_gemm.cuh they are [group, 16 outputs, slice, 2 fragments, 8 outputs, pack of the slice],
// and the last slice may have fewer packs.
struct Fragments {
  uint4* data;
  FastDivmod output_tiles;  // Per group.
  FastDivmod channel_tiles;
  FastDivmod taps;
  int group_channels;
  int group_outputs;
  int count;
  bool is_sliced;
  FastDivmod tap_packs;    // The packs of input channels in a group.
  FastDivmod depth_packs;  // The same over all taps.
};

// `p.x` must be channels-last, and the fragments sliced.
template <class T>
void launch_register_gemm(const Cuda& ctx, const Problem<T>& p, const Fragments& fragments,
                          int max_splits);

// The order of the depth within an mma instruction is free, so the two fragments of a lane take the
// two halves of one pack of channels.
template <class T>
__device__ void write_sliced_fragment(const Problem<T>& p, const Fragments& fragments, int index) {
  constexpr int kWord = 4 / sizeof(T);
  int group = index / kTileOutputs;
  const int position = fragments.depth_packs.divmod(group);
  const int output_tile = fragments.output_tiles.divmod(group);
  const int slice = position / kSlicePacks * kSlicePacks;
  const int width = ::min(fragments.depth_packs - slice, kSlicePacks);
  const int within_slice = (position - slice) * kTileOutputs + index % kTileOutputs;
  const int row = within_slice / width;
  int tap = slice + within_slice % width;
  const int first_channel = fragments.tap_packs.divmod(tap) * kPack<T> + row / 8 * 2 * kWord;

  Pack<T, kPack<T>> pack{};
  for (int i = 0; i < kPack<T>; ++i) {
    const int word = i / kWord;
    const int output = output_tile * kTileOutputs + word % 2 * 8 + row % 8;
    const int channel = first_channel + word / 2 * kWord + i % kWord;
    if (output >= fragments.group_outputs) continue;
    const int filter = group * fragments.group_outputs + output;
    pack.items[i] = p.weight[(filter * fragments.group_channels + channel) * fragments.taps + tap];
  }
  fragments.data[index] = bit_cast<uint4>(pack);
}

// Adjacent threads take adjacent taps, which are innermost in the weights, so the reads coalesce.
template <class T>
__device__ void write_fragment(const Problem<T>& p, const Fragments& fragments, int index) {
  constexpr int kWord = 4 / sizeof(T);
  const int tap = fragments.taps.divmod(index);
  const int lane = index % kWarp;
  int group = index / kWarp;
  const int channel_tile = fragments.channel_tiles.divmod(group);
  const int output_tile = fragments.output_tiles.divmod(group);

  Pack<T, kPack<T>> pack{};
  for (int i = 0; i < kPack<T>; ++i) {
    const int word = i / kWord;
    const int output = output_tile * kTileOutputs + word % 2 * 8 + lane / 4;
    const int channel = (channel_tile * 8 + word / 2 * 4 + lane % 4) * kWord + i % kWord;
    if (output >= fragments.group_outputs || channel >= fragments.group_channels) continue;
    const int filter = group * fragments.group_outputs + output;
    pack.items[i] = p.weight[(filter * fragments.group_channels + channel) * fragments.taps + tap];
  }
  const int within_step = channel_tile % kStepTiles;
  const int tiles = ::min(kStepTiles, fragments.channel_tiles - (channel_tile - within_step));
  const int first = (index / kWarp - within_step) * fragments.taps + tap * tiles;
  fragments.data[(first + within_step) * kWarp + lane] = bit_cast<uint4>(pack);
}

// The first blocks reorder the weights, and the others copy x.
template <class T>
__global__ void __launch_bounds__(ChannelsLastCopy<T>::kThreads)
    prepare(const __grid_constant__ Problem<T> p, Fragments fragments, ChannelsLastCopy<T> copy) {
  pdl_wait();  // Comes first, since the next kernel reads the offsets without waiting.
  pdl_launch_dependents();
  constexpr int kThreads = ChannelsLastCopy<T>::kThreads;
  const int tile = int(blockIdx.x) - divide_up(fragments.count, kThreads);
  if (tile >= 0) return copy.copy_tile(tile);
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= fragments.count) return;
  if (fragments.is_sliced) return write_sliced_fragment(p, fragments, index);
  write_fragment(p, fragments, index);
}

}  // namespace opgraft::deform
