// The explicit GEMM's first kernel, which writes the im2col columns to the workspace.
#pragma once

#include "chunk.cuh"

namespace opgraft::deform {

struct ColumnsTile {
  static constexpr int kPixels = CudaTuning::kColumnPixels;
  static constexpr int kWarps = CudaTuning::kColumnWarps;
};

// The columns are [output pixel, channel, tap], in packs. A block writes one chunk of its pixels.
template <class T>
__global__ void __launch_bounds__(ColumnsTile::kWarps* kWarp)
    write_columns(const __grid_constant__ Problem<T> p, const __grid_constant__ ChunkPlan plan,
                  FastDivmod chunks, uint4* columns) {
  using Tile = ColumnsTile;
  int pixel_tile = blockIdx.x;
  const int first_channel = chunks.divmod(pixel_tile) * plan.chunk_channels;
  const int channels = ::min(plan.chunk_channels, p.channels - first_channel);
  const int pixels = p.images * p.out_pixels();
  const int pixel = pixel_tile * Tile::kPixels + threadIdx.x % Tile::kPixels;
  const OutputPixel out_pixel = p.out_pixel_at(::min(pixel, pixels - 1));
  pdl_wait();  // Comes first, since the next kernel reads the weights without waiting.
  pdl_launch_dependents();
  sample_chunk<Tile>(p, plan, out_pixel, first_channel, channels, dynamic_shared<T>());
  __syncthreads();
  if (pixel >= pixels) return;

  constexpr int kPitch = kChunkPitch<Tile::kPixels>;
  const uint32_t* words = dynamic_shared<uint32_t>() + threadIdx.x % Tile::kPixels;
  uint4* to = columns + (pixel * p.channels + first_channel) / kPack<T> * plan.taps;
  for (int pack = threadIdx.x / Tile::kPixels; pack < channels / kPack<T> * plan.taps;
       pack += Tile::kWarps * kWarp / Tile::kPixels) {
    const uint32_t* from = words + 4 * pack * kPitch;
    to[pack] = {from[0], from[kPitch], from[2 * kPitch], from[3 * kPitch]};
  }
}

}  // namespace opgraft::deform
