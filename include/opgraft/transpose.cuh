// Transposes NCHW to channels-last (NHWC), from which a gathering kernel can load 16 bytes of a
// pixel's channels at once.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft {

// The arguments and the body of a transposing kernel. Launch `tiles()` blocks of kThreads threads,
// each of which calls `copy_tile`. `channels` must be a multiple of kPack<T>, and `to` must be
// aligned to 16 bytes.
template <class T>
struct ChannelsLastCopy {
  static constexpr int kThreads = 256;
  // A tile is kPixels pixels by kPacks packs of channels.
  static constexpr int kPixels = 64;
  static constexpr int kPacks = 8;

  const T* from;
  T* to;
  int images;
  int channels;
  int pixels;

  // The number of tiles along the pixels of an image, along its channels, and in total.
  OPGRAFT_HD int across() const { return divide_up(pixels, kPixels); }
  OPGRAFT_HD int down() const { return divide_up(channels, kPacks * kPack<T>); }
  OPGRAFT_HD int64_t tiles() const { return int64_t{images} * across() * down(); }

  __device__ void copy_tile(int index) const {
    __shared__ Pack<T, kPack<T>> tile[kPixels][kPacks + 1];  // Padded against bank conflicts.
    const int first_pack = index % down() * kPacks;
    const int first_pixel = index / down() % across() * kPixels;
    const int64_t image = index / down() / across();
    const int packs = channels / kPack<T>;
    constexpr int kPacksPerThread = kPixels * kPacks / kThreads;

    Pack<T, kPack<T>> read[kPacksPerThread];
#pragma unroll
    for (int n = 0; n < kPacksPerThread; ++n) {
      const int i = n * kThreads + threadIdx.x;
      const int pixel = ::min(first_pixel + i % kPixels, pixels - 1);
      const int pack = ::min(first_pack + i / kPixels, packs - 1);
      const T* plane = from + (image * channels + pack * kPack<T>)*pixels + pixel;
#pragma unroll
      for (int c = 0; c < kPack<T>; ++c) read[n].items[c] = plane[int64_t{c} * pixels];
    }
#pragma unroll
    for (int n = 0; n < kPacksPerThread; ++n) {
      const int i = n * kThreads + threadIdx.x;
      tile[i % kPixels][i / kPixels] = read[n];
    }
    __syncthreads();
#pragma unroll
    for (int n = 0; n < kPacksPerThread; ++n) {
      const int i = n * kThreads + threadIdx.x;
      const int pixel = first_pixel + i / kPacks;
      const int pack = first_pack + i % kPacks;
      if (pixel >= pixels || pack >= packs) continue;
      reinterpret_cast<uint4*>(to)[(image * pixels + pixel) * packs + pack] =
          bit_cast<uint4>(tile[i / kPacks][i % kPacks]);
    }
  }
};

// An alias, kept for source compatibility.
template <class T>
using Interleaving = ChannelsLastCopy<T>;

}  // namespace opgraft
