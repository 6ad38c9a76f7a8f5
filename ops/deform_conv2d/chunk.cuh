// Samples a chunk of the im2col columns into shared memory: a few channels, for all taps. The depth
// runs over channels and then taps, which is the weights' own order. x is read in either layout.
#pragma once

#include <algorithm>
#include <numeric>
#include <opgraft/device.cuh>

#include "problem.h"

namespace opgraft::deform {

// A "run" is a few adjacent channels of one offset group, which a thread samples together.
inline constexpr int kMaxRun = CudaTuning::kRunChannels;

// The depth of a chunk, in elements.
template <class T>
inline constexpr int kChunkDepth = CudaTuning::kChunkBytes / sizeof(T);

// A chunk's columns are 32-bit words of [depth, output pixel]. This pitch is free of bank
// conflicts.
template <int Pixels>
inline constexpr int kChunkPitch = Pixels + 2;

struct ChunkPlan {
  int run_channels;
  int channel_unit;  // A chunk has a multiple of this many channels.
  int chunk_channels;
  bool has_dense_runs;  // Whether one aligned load fetches a run of a pixel.
  FastDivmod offset_channels;
  FastDivmod taps;
  FastDivmod kernel_width;
};

// `p.taps()` must be at most kChunkDepth<T>.
template <class T>
ChunkPlan plan_chunks(const Problem<T>& p) {
  const int fitting = kChunkDepth<T> / p.taps();
  int run = std::min(kMaxRun, fitting);
  if (p.offset_channels() % p.group_channels() != 0) {
    while (std::gcd(p.offset_channels(), p.group_channels()) % run != 0) --run;
  }
  // Chunks of whole packs keep the loads of the weights aligned.
  const int unit = std::lcm(run, kPack<T>) <= fitting ? std::lcm(run, kPack<T>) : run;
  const bool has_dense_runs = p.x_channels_last && run == kMaxRun &&
                              p.group_channels() % kMaxRun == 0 && misalignment(p.x) % kMaxRun == 0;
  const int chunk_channels = std::min(fitting / unit * unit, p.group_channels());
  return {
      run, unit, chunk_channels, has_dense_runs, p.offset_channels(), p.taps(), p.horizontal.taps};
}

// The elements along the depth in a 32-bit word, and in a "slice": one pack for each of the four
// lanes that share an output channel, which two mma instructions multiply.
template <class T>
inline constexpr int kWordDepth = 4 / sizeof(T);
template <class T>
inline constexpr int kSliceDepth = 4 * kPack<T>;

template <class T, class Tile>
size_t chunk_bytes(const ChunkPlan& plan) {
  const int depth = round_up(plan.chunk_channels * plan.taps, kSliceDepth<T>);
  return sizeof(T) * depth * kChunkPitch<Tile::kPixels>;
}

// Writes the im2col columns of `channels` channels from `first` on, padded with zeros to whole
// slices.
template <class Tile, class T>
__device__ void sample_chunk(const Problem<T>& p, const ChunkPlan& plan,
                             const OutputPixel& out_pixel, int first, int channels, T* columns) {
  constexpr int kItemsPerPass = Tile::kWarps * kWarp / Tile::kPixels;
  const auto column = [&](unsigned depth) -> T& {
    const int word =
        depth / kWordDepth<T> * kChunkPitch<Tile::kPixels> + threadIdx.x % Tile::kPixels;
    return columns[word * kWordDepth<T> + depth % kWordDepth<T>];
  };
  struct Item {
    int tap;
    int channel;  // Within the chunk.
    int offset_group;
    RawOffsets raw;
  };
  const auto load_item = [&](int index) {
    Item item{plan.taps.divmod(index), index * plan.run_channels};
    item.offset_group = plan.offset_channels.divide(first + item.channel);
    if (item.channel < channels) item.raw = p.raw_offsets(out_pixel, item.offset_group, item.tap);
    return item;
  };

  const int pixel_bytes = (p.x_channels_last ? p.channels : 1) * sizeof(T);
  const int channel_stride = p.x_channels_last ? 1 : p.pixels();
  // The pixels of BilinearTaps count through the batch, so one plane of each image is skipped.
  const int64_t skipped = p.x_channels_last ? 0 : int64_t{out_pixel.image} * (p.channels - 1);
  int index = threadIdx.x / Tile::kPixels;
  for (Item next = load_item(index); next.channel < channels;) {
    const Item item = next;
    next = load_item(index += kItemsPerPass);
    int row = item.tap;
    const int tap_column = plan.kernel_width.divmod(row);
    const BilinearTaps taps = p.sample(out_pixel, item.offset_group, row, tap_column, item.raw);
    const int count = ::min(plan.run_channels, channels - item.channel);
    const T* x = p.x + (skipped + first + item.channel) * channel_stride;
    Pack<T, kMaxRun> inputs[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (taps.pixels[i] < 0) continue;
      const T* from = advance_bytes(x, taps.pixels[i], pixel_bytes);
      if (plan.has_dense_runs) {
        inputs[i] = *reinterpret_cast<const Pack<T, kMaxRun>*>(from);
        continue;
      }
#pragma unroll
      for (int c = 0; c < kMaxRun; ++c, from = advance(from, channel_stride)) {
        if (c < count) inputs[i].items[c] = *from;
      }
    }
#pragma unroll
    for (int c = 0; c < kMaxRun; ++c) {
      float value = 0;
      for (int i = 0; i < 4; ++i) value += taps.weights[i] * inputs[i].items[c];
      if (c < count) column((item.channel + c) * plan.taps + item.tap) = value;
    }
  }
  const int depth = channels * plan.taps;
  const int padded = round_up(depth, kSliceDepth<T>);
  for (int k = depth + threadIdx.x / Tile::kPixels; k < padded; k += kItemsPerPass) column(k) = T{};
}

}  // namespace opgraft::deform
