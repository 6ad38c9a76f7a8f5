// The CPU's inner loops. They are plain C++, shaped so that the compiler vectorises them.
#pragma once

#include "cpu_windows.h"

namespace opgraft::grid_sample {

// The hardware prefetcher cannot predict loads that follow a grid. These offsets from a window say
// what to prefetch in software.
struct PrefetchOffsets {
  int64_t next_plane;  // To the same window in the plane that is sampled next.
  int64_t below;       // To a row that later batches will reach.
};

// Gathers the rows of the windows into dense arrays, with one move per row. That is K times fewer
// loads than gather instructions make. It is not inlined, because the compiler would then assemble
// wide vectors here, which costs more than it saves.
template <int K, int Rows, class T>
__attribute__((noinline)) void copy_rows(const T* x, const int* row_steps,
                                         const int* __restrict firsts, int count,
                                         PrefetchOffsets ahead, T (*__restrict rows)[kBatch * K]) {
  constexpr int kPointsPerPrefetch = CpuTuning::kPointsPerPrefetch;
  const T* sources[Rows];
  for (int row = 0; row < Rows; ++row) sources[row] = x + row_steps[row];
  const auto copy = [&](int point) {
    for (int row = 0; row < Rows; ++row) {
      std::memcpy(&rows[row][point * K], sources[row] + firsts[point], K * sizeof(T));
    }
  };
  int point = 0;
  for (; point + kPointsPerPrefetch <= count; point += kPointsPerPrefetch) {
    for (const T* source : sources) prefetch(source, firsts[point] + ahead.next_plane);
    prefetch(sources[Rows - 1], firsts[point] + ahead.below);
    for (int i = 0; i < kPointsPerPrefetch; ++i) copy(point + i);
  }
  for (; point < count; ++point) copy(point);
}

// Samples one plane that is at least K pixels wide, vectorised over the points.
template <int K, int D, class T>
void blend_plane(const Windows<K, D>& windows, const T* x, PrefetchOffsets ahead, T* __restrict y) {
  constexpr int kRows = Windows<K, D>::kRows;
  constexpr int kRowsAtOnce = std::min(kRows, CpuTuning::kRowsPerPass);
  const int count = windows.count;
  alignas(64) T rows[kRowsAtOnce][kBatch * K];
  alignas(64) float sums[kBatch];
  for (int done = 0; done < kRows; done += kRowsAtOnce) {
    copy_rows<K, kRowsAtOnce>(x, windows.row_step + done, windows.first, count, ahead, rows);
    for (int point = 0; point < count; ++point) {
      float sum = done == 0 ? 0.0F : sums[point];
#pragma GCC unroll 4
      for (int row = 0; row < kRowsAtOnce; ++row) {
        float along = 0;
#pragma GCC unroll 4
        for (int i = 0; i < K; ++i) along += windows.weight[0][i][point] * rows[row][point * K + i];
        sum += windows.row_weight(done + row, point) * along;
      }
      if (done + kRowsAtOnce < kRows) {
        sums[point] = sum;
      } else {
        y[point] = sum;
      }
    }
  }
}

// Samples `channels` adjacent channels of each point, N at a time. `channels` must be at least N.
template <int N, int K, int D, class T>
void blend_channels(const Windows<K, D>& windows, const Problem<T>& p, int channels,
                    const T* __restrict x, T* __restrict y) {
  constexpr int kTaps = power(K, D);
  constexpr int kPixelsAhead = CpuTuning::kPrefetchPixelsAhead;
  const int64_t stride = p.pixel_stride;
  int64_t steps[kTaps];
  for (int tap = 0; tap < kTaps; ++tap) {
    steps[tap] = (p.axes[0].step(tap % K) + windows.row_step[tap / K]) * stride;
  }
  for (int point = 0; point < windows.count; ++point, y += stride) {
    float weights[kTaps];
#pragma GCC unroll 16
    for (int tap = 0; tap < kTaps; ++tap) {
      weights[tap] = windows.row_weight(tap / K, point) * windows.weight[0][tap % K][point];
    }
    const T* first = x + windows.first[point] * stride;
    prefetch(first, steps[kTaps - 1] + kPixelsAhead * stride);
    for (int next = 0; next < channels; next += N) {
      const int begin = std::min(next, channels - N);  // The last vector overlaps the one before.
#pragma GCC unroll 1                                   // Unrolled, it would not be vectorised.
      for (int c = 0; c < N; ++c) {
        float sum = 0;
#pragma GCC unroll 64
        for (int tap = 0; tap < kTaps; ++tap) sum += weights[tap] * first[steps[tap] + begin + c];
        y[begin + c] = sum;
      }
    }
  }
}

template <class T>
bool has_nan(const T* values, int64_t count) {
  int found = 0;
  vectorized([&found, values, count] {
    int any = 0;
    for (int64_t i = 0; i < count; ++i) any |= int{std::isnan(float(values[i]))};
    found = any;
  });
  return found != 0;
}

}  // namespace opgraft::grid_sample
