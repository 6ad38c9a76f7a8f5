// Copies planes to channels-last, where a kernel that gathers gets 16 bytes of a pixel at once.
#pragma once

#include <opgraft/device.cuh>

namespace opgraft {

// A block of kThreads copies one tile. `channels` must fill packs, and `to` start one.
template <class T>
struct Interleaving {
  static constexpr int kThreads = 256;
  static constexpr int kPixels = 64;
  static constexpr int kPacks = 8;

  const T* from;
  T* to;
  int images;
  int channels;
  int pixels;

  OPGRAFT_HD int across() const { return divide_up(pixels, kPixels); }
  OPGRAFT_HD int down() const { return divide_up(channels, kPacks * kPack<T>); }
  OPGRAFT_HD int64_t tiles() const { return int64_t{images} * across() * down(); }

  __device__ void copy_tile(int index) const {
    __shared__ Pack<T, kPack<T>> tile[kPixels][kPacks + 1];
    const int first_pack = index % down() * kPacks;
    const int first_pixel = index / down() % across() * kPixels;
    const int64_t image = index / down() / across();
    const int packs = channels / kPack<T>;
    constexpr int kTurns = kPixels * kPacks / kThreads;

    Pack<T, kPack<T>> read[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = turn * kThreads + threadIdx.x;
      const int pixel = ::min(first_pixel + i % kPixels, pixels - 1);
      const int pack = ::min(first_pack + i / kPixels, packs - 1);
      const T* plane = from + (image * channels + pack * kPack<T>)*pixels + pixel;
#pragma unroll
      for (int c = 0; c < kPack<T>; ++c) read[turn].items[c] = plane[int64_t{c} * pixels];
    }
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = turn * kThreads + threadIdx.x;
      tile[i % kPixels][i / kPixels] = read[turn];
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int i = turn * kThreads + threadIdx.x;
      const int pixel = first_pixel + i / kPacks;
      const int pack = first_pack + i % kPacks;
      if (pixel >= pixels || pack >= packs) continue;
      reinterpret_cast<uint4*>(to)[(image * pixels + pixel) * packs + pack] =
          bit_cast<uint4>(tile[i / kPacks][i % kPacks]);
    }
  }
};

}  // namespace opgraft
