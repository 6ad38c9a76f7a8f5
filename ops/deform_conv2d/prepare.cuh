// The kernel that runs before the GEMM. It copies x to channels-last, and reorders the weights into
// tensor-core fragments.
#pragma once

#include <opgraft/transpose.cuh>

#include "problem.h"

namespace opgraft::deform {

// One step of the GEMM's main loop covers one filter tap and this many tiles of input channels, or
// fewer at the end.
inline constexpr int kStepTiles = CudaTuning::kStepTiles;

// The weights as [group, 16 outputs, step, tile of channels, lane], padded with zeros.
struct Fragments {
  uint4* data;
  int output_tiles;  // Per group.
  int channel_tiles;
  int count;
};

template <class T>
__device__ void write_fragment(const Problem<T>& p, const Fragments& fragments, int index) {
  constexpr int kWord = 4 / sizeof(T);
  const int lane = index % kWarp;
  const int rest = index / kWarp / (p.taps() * fragments.channel_tiles);
  const int within = index / kWarp % (p.taps() * fragments.channel_tiles);
  const int first_tile = within / (p.taps() * kStepTiles) * kStepTiles;
  const int tiles = ::min(kStepTiles, fragments.channel_tiles - first_tile);
  const int tap = (within - first_tile * p.taps()) / tiles;
  const int channel_tile = first_tile + (within - first_tile * p.taps()) % tiles;
  const int group = rest / fragments.output_tiles;

  Pack<T, kPack<T>> pack{};
  for (int i = 0; i < kPack<T>; ++i) {
    const int word = i / kWord;
    const int output = rest % fragments.output_tiles * kTileOutputs + word % 2 * 8 + lane / 4;
    const int channel = (channel_tile * 8 + word / 2 * 4 + lane % 4) * kWord + i % kWord;
    if (output >= p.group_outputs() || channel >= p.group_channels()) continue;
    const int filter = group * p.group_outputs() + output;
    pack.items[i] = p.weight[(filter * p.group_channels() + channel) * p.taps() + tap];
  }
  fragments.data[index] = bit_cast<uint4>(pack);
}

// The first blocks reorder the weights, and the others copy x.
template <class T>
__global__ void __launch_bounds__(ChannelsLastCopy<T>::kThreads)
    prepare(const __grid_constant__ Problem<T> p, Fragments fragments, ChannelsLastCopy<T> copy) {
  pdl_launch_dependents();
  constexpr int kThreads = ChannelsLastCopy<T>::kThreads;
  const int tile = int(blockIdx.x) - divide_up(fragments.count, kThreads);
  if (tile >= 0) return copy.copy_tile(tile);
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < fragments.count) write_fragment(p, fragments, index);
}

}  // namespace opgraft::deform
