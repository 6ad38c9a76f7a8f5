// Nearest neighbour that stores aligned packs, even if rows are unaligned. A "band" is kPack<T>
// consecutive rows of y, which together are always whole packs. A thread takes the same pack of
// several bands, so it finds the pack's columns only once.
#pragma once

#include "cuda_tools.cuh"

namespace opgraft::resize {

inline constexpr int kNearestThreads = CudaTuning::kNearestThreads;

struct Bands {
  int rows;              // In all of y.
  int bands_per_thread;  // They are blockDim.y apart.
  FastDivmod across;     // The blocks along a band.
  FastDivmod channels, row_length, height, depth;
  bool is_one_wave;
};

// A row of y must hold at least a pack, so that a pack lies in at most two rows.
template <class T>
__global__ void __launch_bounds__(kNearestThreads)
    nearest_kernel(Geometry g, Bands bands, const T* __restrict__ x, T* __restrict__ y) {
  constexpr int kCount = kPack<T>;
  int block = blockIdx.x;
  const int pack = bands.across.divmod(block) * blockDim.x + threadIdx.x;
  const int block_rows = kCount * blockDim.y * bands.bands_per_thread;
  const int first_row = block * block_rows;

  // Where each of the block's rows starts in x.
  int* const row_starts = dynamic_shared<int>();
  for (int i = threadIdx.y * blockDim.x + threadIdx.x; i <= block_rows;
       i += blockDim.x * blockDim.y) {
    int plane = first_row + ::min(i, bands.rows - 1 - first_row);
    const int row = g.height.taps<1>(bands.height.divmod(plane)).begin;
    const int slice = g.depth.taps<1>(bands.depth.divmod(plane)).begin;
    row_starts[i] = plane * g.in_plane() + slice * g.in_slice() + row * g.in_row();
  }

  int row = pack * kCount;
  const int first_element = bands.row_length.divmod(row);
  const int in_first_row = bands.row_length - first_element;
  int columns[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    int pixel = i < in_first_row ? first_element + i : i - in_first_row;
    const int channel = bands.channels.divmod(pixel);
    columns[i] = g.width.taps<1>(pixel).begin * g.channels + channel;
  }
  __syncthreads();
  if (pack >= bands.row_length) return;

  pdl_wait();
  if (bands.is_one_wave) pdl_launch_dependents();
  const int end = ::min(block_rows, bands.rows - first_row);
  y += first_row * bands.row_length + first_element;
#pragma unroll 2
  for (row += kCount * threadIdx.y; row < end; row += kCount * blockDim.y) {
    const int starts[] = {row_starts[row], row_starts[row + 1]};
    Pack<T, kCount> result;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      result.items[i] = *advance(x, (i < in_first_row ? starts[0] : starts[1]) + columns[i]);
    }
    T* to = advance(y, row * bands.row_length);
    if (in_first_row >= kCount || row + 1 < end) {
      *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(result);
      continue;
    }
    // y ends within this pack.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < in_first_row) to[i] = result.items[i];
    }
  }
}

template <class T>
bool suits_bands(const Geometry& g, const T* x, const T* y) {
  const int outputs = g.planes * g.out_plane();
  const int outputs_per_sm = outputs / multiprocessors();
  const int most_per_sm = g.out_row() % kPack<T> == 0
                              ? CudaTuning::kMaxNearestOutputsPerSmInAlignedRows
                              : CudaTuning::kMaxNearestOutputsPerSm;
  return misalignment(y) == 0 && !has_packed_pixels(g, x, y) && g.out_plane() >= g.in_plane() &&
         g.out_row() >= kPack<T> && outputs / g.out_row() >= CudaTuning::kMinBands * kPack<T> &&
         outputs_per_sm >= CudaTuning::kMinNearestOutputsPerSm && outputs_per_sm <= most_per_sm;
}

// Launches nothing and returns false if the call is not for this kernel.
template <class T>
bool try_nearest(const Cuda& ctx, const Geometry& g, const T* x, T* y) {
  const bool is_nearest = g.depth.is_nearest() && g.height.is_nearest() && g.width.is_nearest();
  if (!is_nearest || !suits_bands(g, x, y)) return false;
  const int sms = multiprocessors();
  const int rows = g.planes * g.depth.out * g.height.out;
  const int packs_per_sm = rows * g.out_row() / kPack<T> / sms;
  const int bands_per_thread = packs_per_sm >= CudaTuning::kMinPacksPerSmForFourBands  ? 4
                               : packs_per_sm >= CudaTuning::kMinPacksPerSmForTwoBands ? 2
                                                                                       : 1;
  // A band has as many packs as a row has elements.
  const int packs = even_part_size(g.out_row(), kNearestThreads);
  const int adjacent_bands = kNearestThreads / packs;
  const int block_rows = kPack<T> * adjacent_bands * bands_per_thread;
  const int across = divide_up(g.out_row(), packs);
  const int blocks = across * divide_up(rows, block_rows);
  const bool is_one_wave =
      blocks * packs * adjacent_bands <= CudaTuning::kMaxEarlyThreadsPerSm * sms;
  const Bands bands{rows,        bands_per_thread, across,      g.channels,
                    g.out_row(), g.height.out,     g.depth.out, is_one_wave};
  ctx.launch({blocks,
              {packs, adjacent_bands},
              sizeof(int) * (block_rows + 1),
              kProgrammaticDependentLaunch},
             nearest_kernel<T>, g, bands, x, y);
  return true;
}

}  // namespace opgraft::resize
