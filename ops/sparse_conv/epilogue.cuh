// How the CUDA kernels of sparse_conv write their results.
#pragma once

#include "convolution.h"
#include "grid_stride.cuh"

namespace opgraft::sparse {

// Finishes N consecutive channels of one row. `has_whole_packs` says that the rows of y, bias and
// residual are aligned to 16 bytes.
template <class T, int N>
__device__ void finish_channels(const Convolution<T>& p, int row, int channel, Values<N> sums,
                                bool has_whole_packs) {
  if (has_whole_packs && !isnan(sums.total())) {
    const int64_t at = int64_t{row} * p.out_channels + channel;
    const auto add = [&](const T* from) {
      const auto terms = *reinterpret_cast<const Pack<T, N>*>(from);
      for (int i = 0; i < N; ++i) sums[i] += float(terms.items[i]);
    };
    if (p.bias) add(p.bias + channel);
    if (p.residual) add(p.residual + at);
    Pack<T, N> results;
    for (int i = 0; i < N; ++i) results.items[i] = T(p.activated(sums[i]));
    *reinterpret_cast<Pack<T, N>*>(p.y + at) = results;
    return;
  }
  // The tensor cores make a NaN of an infinite weight times a missing neighbour's zeros, and in
  // fp32 of any infinity. So a NaN is computed again without them.
#pragma unroll 1
  for (int own = channel; own < ::min(channel + N, p.out_channels); ++own) {
    p.finish(row, own, isnan(sums[0]) ? p.sum(row, own) : sums[0]);
    // Shifting keeps the sums in registers, which an index would not.
    for (int i = 1; i < N; ++i) sums[i - 1] = sums[i];
  }
}

// Writes the rows from the count on, if they are wanted or have an overflow to show.
template <class T>
__device__ void write_padding(const Convolution<T>& p) {
  if (!p.fills_padding && !p.count.has_overflowed()) return;
  const T background(p.count.background());
  T* const first = p.y + int64_t{p.count.rows()} * p.out_channels;
  for_each_index(int64_t{p.count.capacity - p.count.rows()} * p.out_channels,
                 [&](int64_t index) { first[index] = background; });
}

}  // namespace opgraft::sparse
