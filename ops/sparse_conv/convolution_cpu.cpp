// The CPU kernel. For a block of output rows and one tap at a time, it gathers the rows that have
// that neighbour, and multiplies them by the tap's weights, which stay in the cache meanwhile.
#include <opgraft/simd.h>

#include <algorithm>

#include "convolution.h"

namespace opgraft::sparse {
namespace {

constexpr int kBlockRows = CpuTuning::kBlockRows;
constexpr int kTileRows = CpuTuning::kTileRows;
constexpr int kTileVectors = 2;

// Adds x [kTileRows, depth] times weights [depth, width] to the rows of sums that `to` points to.
template <int Lanes>
void multiply_add(const float* x, const float* weights, int depth, int width, int out_channels,
                  float* const* to) {
  for (int column = 0; column < out_channels; column += kTileVectors * Lanes) {
    Vector<Lanes> sums[kTileRows][kTileVectors]{};
    for (int k = 0; k < depth; ++k) {
      for (int v = 0; v < kTileVectors; ++v) {
        Vector<Lanes> w;
        w.load(weights + int64_t{k} * width + column + v * Lanes);
        for (int row = 0; row < kTileRows; ++row)
          sums[row][v].lanes += x[row * depth + k] * w.lanes;
      }
    }
    for (int row = 0; row < kTileRows; ++row) {
      for (int v = 0; v < kTileVectors; ++v) {
        Vector<Lanes> total;
        total.load(to[row] + column + v * Lanes);
        total.lanes += sums[row][v].lanes;
        total.store(to[row] + column + v * Lanes);
      }
    }
  }
}

template <int Lanes, class T>
void convolve_block(const Convolution<T>& p, const float* weights, int width, int first, int rows) {
  const int depth = p.in_channels;
  // The extra row takes the products of a tile's unused rows.
  AlignedArray<float> sums(size_t(rows + 1) * width);
  AlignedArray<float> x(size_t{kTileRows} * depth);
  float* to[kTileRows];
  for (int tap = 0; tap < p.taps; ++tap) {
    int gathered = 0;
    for (int row = 0; row < rows; ++row) {
      if (const int source = p.neighbours(tap, first + row); p.is_input_row(source)) {
        std::copy_n(p.features + int64_t{source} * depth, depth, &x[size_t(gathered) * depth]);
        to[gathered++] = &sums[size_t(row) * width];
      }
      if (gathered == kTileRows || (gathered > 0 && row == rows - 1)) {
        std::fill(to + gathered, to + kTileRows, &sums[size_t(rows) * width]);
        multiply_add<Lanes>(x.data(), weights + int64_t{tap} * depth * width, depth, width,
                            p.out_channels, to);
        gathered = 0;
      }
    }
  }
  for (int row = 0; row < rows; ++row) {
    for (int channel = 0; channel < p.out_channels; ++channel) {
      p.finish(first + row, channel, sums[size_t(row) * width + channel]);
    }
  }
}

}  // namespace

template <class T>
void convolve(const Cpu& ctx, const Convolution<T>& p) {
  const int width = round_up(p.out_channels, kCpuChannelMultiple);
  const int64_t depth = int64_t{p.taps} * p.in_channels;
  auto* weights = ctx.scratch<float>(depth * width);
  ctx.parallel_for(depth, kBlockRows, [&](int64_t begin, int64_t end) {
    for (int channel = 0; channel < width; ++channel) {
      for (int64_t k = begin; k < end; ++k) {
        weights[k * width + channel] =
            channel < p.out_channels ? float(p.weight[channel * depth + k]) : 0;
      }
    }
  });

  const int rows = p.count.rows();
  ctx.parallel_for(rows, kBlockRows, [&](int64_t begin, int64_t end) {
    with_best_lanes([&](auto lanes) {
      for (auto first = int(begin); first < end; first += kBlockRows) {
        convolve_block<lanes>(p, weights, width, first, std::min(kBlockRows, int(end) - first));
      }
    });
  });
  if (p.fills_padding || p.count.has_overflowed()) {
    std::fill_n(p.y + int64_t{rows} * p.out_channels,
                int64_t{p.count.capacity - rows} * p.out_channels, T(p.count.background()));
  }
}

template void convolve(const Cpu&, const Convolution<float>&);
template void convolve(const Cpu&, const Convolution<half>&);
template void convolve(const Cpu&, const Convolution<bfloat16>&);

}  // namespace opgraft::sparse
