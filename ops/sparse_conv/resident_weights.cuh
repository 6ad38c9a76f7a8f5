// The tensor-core kernel for narrow layers, from sm_80 on. All weights stay in shared memory, and
// each warp loads its rows' neighbours straight into mma fragments. So a missing neighbour costs no
// memory traffic, and no warp waits for another.
//
// The weights are the mma's A operand, and eight output rows its B operand. A slice is 64 bytes of
// the depth: the four lanes of a quad each load one pack of it, and use its halves in two mmas.
// That permutes the depth, which is harmless, since the weights are permuted alike.
#pragma once

#include <opgraft/mma.cuh>

#include "epilogue.cuh"

namespace opgraft::sparse {

template <class T, class Shape>
struct ResidentWeights {
  static constexpr int kThreads = Shape::kWarps * kWarp;
  static constexpr int kQuad = 4;
  static constexpr int kGroupRows = 8;
  static constexpr int kWarpRows = Shape::kRowGroups * kGroupRows;
  // The mmas along the output channels. A lane's sums are for consecutive channels.
  static constexpr int kFragments = Shape::kColumns / 16;
  static constexpr int kLaneChannels = 2 * kFragments;
  // A slice's weights: for each fragment and half, one pack for each lane.
  static constexpr int kSlicePacks = kFragments * 2 * kWarp;

  OPGRAFT_HD static int slices_for(int depth_packs) {
    return round_up(divide_up(depth_packs, kQuad), Shape::kSlicesInFlight);
  }

  const Convolution<T>& p;
  FastDivmod row_packs;
  int slices;
  int lane;

  // Copies the weights to shared memory, in the order in which the lanes read them.
  __device__ void stage_weights() const {
    const int depth = p.taps * row_packs;
#pragma unroll 4
    for (int item = int(threadIdx.x / kWarp); item < slices * kFragments; item += Shape::kWarps) {
      const int position = item / kFragments * kQuad + lane % kQuad;
      const auto read = [&](int channel) {
        const bool exists = channel < p.out_channels && position < depth;
        return exists ? reinterpret_cast<const uint4*>(p.weight)[channel * depth + position]
                      : uint4{};
      };
      const int channel = lane / kQuad * kLaneChannels + item % kFragments * 2;
      const uint4 upper = read(channel);
      const uint4 lower = read(channel + 1);
      uint4* to = dynamic_shared<uint4>() + item * 2 * kWarp + lane;
      to[0] = {upper.x, lower.x, upper.y, lower.y};
      to[kWarp] = {upper.z, lower.z, upper.w, lower.w};
    }
    __syncthreads();
  }

  // What a lane gathers in one slice.
  struct Sources {
    int rows[Shape::kRowGroups];
    int channel_pack;
    unsigned limit;  // The rows that exist; 0 past the last tap.
  };

  __device__ Sources read_sources(int slice, const unsigned (&outputs)[Shape::kRowGroups]) const {
    Sources sources;
    int tap = slice * kQuad + lane % kQuad;
    sources.channel_pack = row_packs.divmod(tap);
    sources.limit = tap < p.taps ? p.input_rows : 0;
    const int32_t* from = advance_bytes(p.neighbours.data, ::min(tap, p.taps - 1),
                                        p.neighbours.capacity * int{sizeof(int32_t)});
    for (int group = 0; group < Shape::kRowGroups; ++group)
      sources.rows[group] = from[outputs[group]];
    return sources;
  }

  __device__ uint4 gather(const Sources& sources, int group) const {
    const int row = sources.rows[group];
    const uint4* pack =
        advance_bytes(reinterpret_cast<const uint4*>(p.features) + sources.channel_pack, row,
                      row_packs * kPackBytes);
    return unsigned(row) < sources.limit ? *pack : uint4{};
  }

  using Sums = float[Shape::kRowGroups][kFragments][4];

  __device__ void add_products(int slice, const uint4 (&x)[Shape::kRowGroups], Sums& sums) const {
#pragma unroll
    for (int step = 0; step < 2 * kFragments; ++step) {
      const uint4 weights = dynamic_shared<uint4>()[slice * kSlicePacks + step * kWarp + lane];
#pragma unroll
      for (int group = 0; group < Shape::kRowGroups; ++group) {
        const uint4 pack = x[group];
        multiply_add<T, true>(sums[group][step / 2], weights,
                              step % 2 == 0 ? uint2{pack.x, pack.y} : uint2{pack.z, pack.w});
      }
    }
  }

  // Computes the kWarpRows rows from `first` on. Rows from `end` on repeat the last one.
  __device__ void compute_rows(int first, int end, bool has_whole_packs) const {
    constexpr int kBatch = Shape::kSlicesInFlight;
    unsigned outputs[Shape::kRowGroups];
    for (int group = 0; group < Shape::kRowGroups; ++group) {
      outputs[group] = ::min(first + group * kGroupRows + lane / kQuad, end - 1);
    }
    Sources sources[kBatch];
    for (int i = 0; i < kBatch; ++i) sources[i] = read_sources(i, outputs);
    Sums sums = {};
#pragma unroll 1
    for (int slice = 0; slice < slices; slice += kBatch) {
      uint4 x[kBatch][Shape::kRowGroups];
      for (int i = 0; i < kBatch; ++i) {
        for (int group = 0; group < Shape::kRowGroups; ++group)
          x[i][group] = gather(sources[i], group);
      }
      for (int i = 0; i < kBatch; ++i) sources[i] = read_sources(slice + kBatch + i, outputs);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) add_products(slice + i, x[i], sums);
    }

    const int channel = lane / kQuad * kLaneChannels;
#pragma unroll
    for (int own = 0; own < 2 * Shape::kRowGroups; ++own) {
      const int row = first + own / 2 * kGroupRows + lane % kQuad * 2 + own % 2;
      Values<kLaneChannels> values;
      for (int i = 0; i < kLaneChannels; ++i) values[i] = sums[own / 2][i / 2][i % 2 * 2 + own % 2];
      if (row < end && channel < p.out_channels)
        finish_channels(p, row, channel, values, has_whole_packs);
    }
  }
};

// One block runs on each SM, and takes consecutive rows, whose neighbours then meet in its L1
// cache.
template <class T, class Shape>
__global__ void __launch_bounds__(Shape::kWarps* kWarp, 1)
    convolve_with_resident_weights(const Convolution<T> p, FastDivmod row_packs,
                                   bool has_whole_packs) {
#if __CUDA_ARCH__ >= 800
  using Kernel = ResidentWeights<T, Shape>;
  follow_previous_kernel();
  const Kernel kernel{p, row_packs, Kernel::slices_for(p.taps * row_packs),
                      int(threadIdx.x % kWarp)};
  const int rows = p.count.rows();
  kernel.stage_weights();
  write_padding(p);
  const int share = round_up(divide_up(rows, int(gridDim.x)), Kernel::kWarpRows);
  const int end = ::min(int(blockIdx.x + 1) * share, rows);
  for (int first = int(blockIdx.x) * share + int(threadIdx.x / kWarp) * Kernel::kWarpRows;
       first < end; first += Shape::kWarps * Kernel::kWarpRows) {
    kernel.compute_rows(first, end, has_whole_packs);
  }
#endif
}

}  // namespace opgraft::sparse
